//! The command line: parses, dispatches, and turns the result into an exit code.

mod doctor;
mod flags;
mod held;
mod init;
mod logging;
mod output;
mod prune;
mod replay;
mod run;
mod slot;
mod status;
mod target;
mod time;
mod verify;

use std::process::ExitCode;

use clap::{
    ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, builder::BoolishValueParser, error::ErrorKind,
    parser::ValueSource,
};

use self::{flags::Global, logging::WhenUnread, output::say};
use crate::outbox::failure::{Failure, Result};

/// A relay does not start if one of these is merely left out, so its variable must be able to say that there is none.
const DROPPED_WHEN_EMPTY: [&str; 7] =
    ["column", "header-column", "set", "header", "skip-when", "message-prefix", "stream"];

/// Relays a Postgres outbox to RabbitMQ, in commit order, from a logical replication slot
#[derive(Parser)]
#[command(name = "outbox-cdc", version, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    global: Global,
    #[command(flatten)]
    run: flags::Relay,
}

#[derive(Subcommand)]
enum Command {
    /// Run the relay. This is what happens without a command
    Run(flags::Relay),
    /// Create the table if it is missing, the publication and the slot
    Init(init::Args),
    /// Check Postgres and RabbitMQ without changing either, and print the fix for each finding
    Doctor(doctor::Args),
    /// Show where the slot is, what waits, and what blocks delivery. Without --slot, list the slots
    Status(status::Args),
    /// Look into the slot, or change it
    #[command(subcommand)]
    Slot(slot::Command),
    /// Manage messages that were set aside or scheduled
    #[command(subcommand)]
    Held(held::Command),
    /// Check that each row of the table was delivered, and list those that were missed
    Verify(verify::Args),
    /// Send rows from the table again, with their original ids
    Replay(replay::Args),
    /// Delete old rows that have been delivered
    Prune(prune::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let cli = match parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            eprint!("{}", without_passwords(&error.render().to_string()));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    let command = cli.command.unwrap_or(Command::Run(cli.run));
    let when_unread = if matches!(command, Command::Run(_)) { WhenUnread::DropLines } else { WhenUnread::Wait };
    let log = logging::start(&cli.global, when_unread);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Failure::from).and_then(|runtime| {
        let result = runtime.block_on(dispatch(&cli.global, command));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    log.finish(&cli.global, result.as_ref().err());
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn dispatch(global: &Global, command: Command) -> Result<()> {
    match command {
        Command::Run(args) => run::run(global, args).await,
        Command::Init(args) => init::run(global, args).await,
        Command::Doctor(args) => doctor::run(global, args).await,
        Command::Status(args) => status::run(global, args).await,
        Command::Slot(command) => slot::run(global, command).await,
        Command::Held(command) => held::run(global, command).await,
        Command::Verify(args) => verify::run(global, args).await,
        Command::Replay(args) => replay::run(global, args).await,
        Command::Prune(args) => prune::run(global, args).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "outbox-cdc", &mut script);
            say(String::from_utf8_lossy(&script));
            Ok(())
        }
    }
}

fn parse() -> std::result::Result<Cli, clap::Error> {
    let mut command = with_variables(Cli::command());
    let matches = command.try_get_matches_from_mut(std::env::args_os())?;
    let cli = Cli::from_arg_matches(&matches)?;
    let is_typed = |arg: &&clap::Arg| {
        !arg.is_global_set()
            && matches.ids().any(|id| id == arg.get_id())
            && matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let misplaced = command.get_arguments().find(is_typed).map(ToString::to_string);
    if let Some((flag, name)) = misplaced.zip(matches.subcommand_name()) {
        return Err(command
            .error(ErrorKind::ArgumentConflict, format!("{flag} goes after the command `{name}`, not before it")));
    }
    if cli.global.slot.is_none() && !matches!(cli.command, Some(Command::Completions { .. } | Command::Status(_))) {
        return Err(command.error(
            ErrorKind::MissingRequiredArgument,
            "name the slot, as in --slot orders_outbox, or set OUTBOX_CDC_SLOT",
        ));
    }
    Ok(cli)
}

/// Gives each configuration flag, which is each one under a heading, its `OUTBOX_CDC_*` variable.
fn with_variables(command: clap::Command) -> clap::Command {
    let takes_relay_flags = command.get_arguments().any(|arg| arg.get_long() == Some("on-failure"));
    let configure = |arg: clap::Arg| {
        let Some(long) = arg.get_help_heading().and(arg.get_long()) else { return arg };
        let variable = format!("OUTBOX_CDC_{}", long.to_uppercase().replace('-', "_"));
        // Deployment templates leave unused variables empty, and a command must then go by the stored setting.
        let has_empty_value =
            ["exchange", "routing-key"].contains(&long) || (takes_relay_flags && DROPPED_WHEN_EMPTY.contains(&long));
        let is_blank = !has_empty_value && std::env::var_os(&variable).is_some_and(|value| value.is_empty());
        let arg = if is_blank { arg } else { arg.env(variable).hide_env_values(true) };
        match arg.get_action() {
            ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
            _ => arg.ignore_case(true),
        }
    };
    command.mut_args(configure).mut_subcommands(with_variables)
}

/// A usage error quotes the argument that it stumbled on, which may be a misplaced URL.
fn without_passwords(text: &str) -> String {
    let hide = |word: &str| match (word.find("://").zip(word.rfind('@')), word.to_ascii_lowercase().find("password=")) {
        (_, Some(at)) => format!("{}password=... ", &word[..at]),
        (Some((scheme, at)), _) if scheme < at => format!("{}://...{}", &word[..scheme], &word[at..]),
        _ => word.to_owned(),
    };
    text.split_inclusive('\n').map(hide).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(command: &clap::Command) -> Vec<(String, Option<String>)> {
        let own = command.get_arguments().filter_map(|arg| {
            Some((
                format!("--{}", arg.get_long()?),
                arg.get_env().map(|variable| variable.to_string_lossy().into_owned()),
            ))
        });
        own.chain(command.get_subcommands().flat_map(flags)).collect()
    }

    #[test]
    fn help_and_the_docs_name_the_same_flags() {
        let command = with_variables(Cli::command());
        command.clone().debug_assert();
        let read = |page: &str| std::fs::read_to_string(format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let (configuration, commands, flags) = (read("configuration.md"), read("commands.md"), flags(&command));
        for (flag, variable) in &flags {
            let page = if variable.is_some() { &configuration } else { &commands };
            assert!(page.contains(&format!("`{flag}")), "{flag} is not documented");
        }
        for row in configuration.lines().filter_map(|line| line.strip_prefix("| `--")) {
            let documented = format!("--{}", row.split([' ', '`']).next().unwrap());
            assert!(flags.iter().any(|(flag, _)| *flag == documented), "{documented} does not exist");
        }
    }
}
