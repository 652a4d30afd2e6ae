/// A message is several small allocations that are freed long after they were made, which is glibc's slow path.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    outbox_cdc::main()
}
