fn main() -> std::process::ExitCode {
    outbox_cdc::main()
}
