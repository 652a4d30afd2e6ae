//! `outbox-cdc slot`

mod advance;
mod drop;
mod peek;
mod reset;

use std::time::Duration;

use serde_json::{Value, json};

use super::{flags::Global, output, target::Target};
use crate::{
    outbox::{failure::Result, lsn::Lsn, message::Message},
    postgres::outbox::Outbox,
};

/// How many of the affected messages a plan lists.
const LISTED: usize = 20;
/// How long a plan counts them before it settles for a lower bound.
const COUNTING_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the next messages, without moving the slot
    Peek(peek::Args),
    /// Skip messages by moving the slot forward
    Advance(advance::Args),
    /// Repair the publication and the slot, and have the relay send what was missed from the table
    Reset(reset::Args),
    /// Decommission the slot, or the name of a relay that polls
    Drop(drop::Args),
}

pub async fn run(global: &Global, command: Command) -> Result<()> {
    match command {
        Command::Peek(args) => peek::run(global, args).await,
        Command::Advance(args) => advance::run(global, args).await,
        Command::Reset(args) => reset::run(global, args).await,
        Command::Drop(args) => drop::run(global, args).await,
    }
}

async fn known(global: &Global) -> Result<Target<'_>> {
    let target = Target::known(global).await?;
    target.check_is_not_polled()?;
    Ok(target)
}

/// The messages that a change to the slot would affect.
#[derive(Default)]
struct Affected {
    /// Without their bodies, and with their sizes.
    first: Vec<(Message, usize)>,
    count: u64,
    /// Why the count stopped short.
    cut_short: Option<String>,
}

impl Affected {
    fn add(&mut self, message: Message) {
        self.count += 1;
        if self.first.len() < LISTED {
            let size = message.body.len();
            self.first.push((Message { body: bytes::Bytes::new(), ..message }, size));
        }
    }

    /// A slot that cannot be read must not stop the command that is meant to mend it.
    async fn count(mut self, counting: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Self {
        let counted = output::busy("reading the slot", tokio::time::timeout(COUNTING_TIME, counting(&mut self))).await;
        self.cut_short = match counted {
            Ok(Ok(())) => None,
            Ok(Err(failure)) => Some(crate::outbox::printable(failure.cause())),
            Err(_) => Some(format!("counting stopped after {} s", COUNTING_TIME.as_secs())),
        };
        self
    }

    async fn before(target: &Target<'_>, outbox: Result<&Outbox>, end: Lsn) -> Self {
        let counting = async |affected: &mut Self| {
            let mut messages = target.backlog(outbox?).await?.read_to(end).await?;
            while let Some(message) = messages.next().await? {
                affected.add(message);
            }
            Ok(())
        };
        Self::default().count(counting).await
    }

    fn summary(&self) -> String {
        let count = output::count(self.count, "message");
        match &self.cut_short {
            None => count,
            Some(why) if self.count == 0 => format!("an unknown number of messages ({why})"),
            Some(why) => format!("at least {count} ({why})"),
        }
    }

    /// Empty, or lines that each end with a newline.
    fn listing(&self) -> String {
        match self.count - self.first.len() as u64 {
            _ if self.first.is_empty() => String::new(),
            0 => format!("{}\n", list(&self.first)),
            more => format!("{}\nand {more} more\n", list(&self.first)),
        }
    }

    fn json(&self) -> Value {
        let first: Vec<Value> = self.first.iter().map(|(message, size)| output::describe(message, *size)).collect();
        json!({"count": self.count, "is_lower_bound": self.cut_short.is_some(), "first": first})
    }
}

fn list(messages: &[(Message, usize)]) -> String {
    let rows = messages.iter().map(|(message, size)| {
        [
            message.position.map(|position| position.passed_at().to_string()).unwrap_or_default(),
            message.id.to_string(),
            message.event_type.as_deref().unwrap_or_default().into(),
            message.aggregate(),
            match (&message.defect, message.scheduled_for) {
                _ if message.is_left_out => "none: it matches --skip-when".into(),
                (Some(defect), _) => format!("none: {defect}"),
                (None, Some(time)) => format!("{} at {:.0}", message.destination(), output::instant(time)),
                (None, None) => message.destination(),
            },
            output::bytes(*size as u64),
        ]
    });
    output::table(["LSN", "ID", "TYPE", "AGGREGATE", "DESTINATION", "SIZE"], rows)
}
