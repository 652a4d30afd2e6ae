//! `outbox-cdc held`

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    flags::Global,
    output::{self, Consent, Format},
    target::Target,
};
use crate::{
    outbox::{
        failure::{Failure, Result},
        headers::{Header, Headers, is_short_text},
        message::Message,
        printable,
    },
    postgres::{
        lock,
        state::{
            self,
            held_admin::{Filter, Listed},
            record::Record,
        },
    },
};

const PLAN_ROWS: u32 = 20;
/// Longer than a relay's pause between two attempts at the message that it waits on.
const ADD_PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List held and failed messages, oldest first
    List(Listing),
    /// Show held messages in full
    Show {
        #[command(flatten)]
        listing: Listing,
        /// Show the payloads too
        #[arg(long)]
        payload: bool,
    },
    /// Set aside the message that the relay is waiting on, so that the rest can flow
    Add {
        /// The message's id, as `status` shows it
        id: String,
        /// Accepted for symmetry; this command destroys nothing and does not ask
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Have the relay try held messages again now, with corrections if given
    Retry {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        correction: Correction,
        #[command(flatten)]
        consent: Consent,
    },
    /// Give up on held messages; those queued behind them go on
    Discard {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
pub struct Selection {
    /// Message ids
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// The messages of this aggregate
    #[arg(long, value_name = "ID", alias = "aggregate")]
    aggregate_id: Option<String>,
    /// The messages of aggregates of this type
    #[arg(long, value_name = "TYPE")]
    aggregate_type: Option<String>,
    /// Every held message
    #[arg(long, conflicts_with_all = ["ids", "aggregate_id", "aggregate_type"])]
    all: bool,
}

#[derive(clap::Args)]
pub struct Listing {
    #[command(flatten)]
    selection: Selection,
    /// Include messages released or discarded in the last 7 days
    #[arg(long)]
    closed: bool,
    /// How many messages to list
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    limit: u32,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Correction {
    /// Replace the payload of the one selected message
    #[arg(long, value_name = "TEXT")]
    payload: Option<String>,
    /// The same, from a file, byte for byte
    #[arg(long, value_name = "FILE", conflicts_with = "payload")]
    payload_file: Option<PathBuf>,
    /// Replace the headers that came from the row with this JSON object
    #[arg(long, value_name = "JSON")]
    headers: Option<String>,
    /// Send to this exchange instead
    #[arg(long, value_name = "NAME")]
    exchange: Option<String>,
    /// Send with this routing key instead
    #[arg(long, value_name = "KEY")]
    routing_key: Option<String>,
}

impl Selection {
    fn filter(&self) -> Filter {
        let ids = self.ids.iter().map(|id| id.trim().into()).collect();
        Filter {
            ids,
            aggregate_id: self.aggregate_id.clone(),
            aggregate_type: self.aggregate_type.clone(),
            ..Filter::default()
        }
    }

    fn is_narrowed(&self) -> bool {
        !self.ids.is_empty() || self.aggregate_id.is_some() || self.aggregate_type.is_some()
    }
}

pub async fn run(global: &Global, command: Command) -> Result<()> {
    let target = Target::known(global).await?;
    if target.record.is_none() {
        let cause = format!(
            "no relay has kept a record of the slot {} that this role can read, so nothing is held",
            target.name
        );
        return Err(Failure::operator(cause, state::GRANT));
    }
    match command {
        Command::List(listing) => list(&target, &listing, None).await,
        Command::Show { listing, payload } => list(&target, &listing, Some(payload)).await,
        Command::Add { id, format, .. } => add(&target, id.trim(), &format).await,
        Command::Retry { selection, correction, consent } => retry(&target, &selection, correction, &consent).await,
        Command::Discard { selection, consent } => discard(&target, &selection, &consent).await,
    }
}

fn no_match() -> Failure {
    Failure::operator("no held message matches", "see `outbox-cdc held list`")
}

fn time(time: std::time::SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or_default())
}

fn describe(held: &Listed) -> Value {
    let mut described = output::describe(&held.message, held.size as usize);
    (described["state"], described["attempts"]) = (json!(held.state), json!(held.attempts));
    (described["last_error"], described["held_at"]) = (json!(held.last_error), json!(time(held.held_at)));
    described["next_attempt_at"] = json!(held.next_attempt_at.map(time));
    described
}

fn table(listed: &[Listed], total: i64) -> String {
    let rows = listed.iter().map(|Listed { message, state, attempts, last_error, .. }| {
        let kind = message.event_type.as_deref().unwrap_or_default().into();
        [
            message.id.to_string(),
            state.clone(),
            attempts.to_string(),
            kind,
            message.aggregate(),
            message.destination(),
            last_error.clone().unwrap_or_default(),
        ]
    });
    let more = Some(total - listed.len() as i64).filter(|more| *more > 0).map(|more| format!("\nand {more} more"));
    output::table(["ID", "STATE", "ATTEMPTS", "TYPE", "AGGREGATE", "DESTINATION", "LAST ERROR"], rows)
        + &more.unwrap_or_default()
}

/// `in_full` says whether to show the payloads as well.
async fn list(target: &Target<'_>, listing: &Listing, in_full: Option<bool>) -> Result<()> {
    let filter = Filter { closed: listing.closed, ..listing.selection.filter() };
    let (total, _) = target.held().count(&filter).await?;
    let listed = target.held().list(&filter, listing.limit, in_full == Some(true)).await?;
    let mut messages: Vec<Value> = listed.iter().map(describe).collect();
    let text = match in_full {
        Some(_) if listed.is_empty() => return Err(no_match()),
        None if listed.is_empty() => "No messages are held.".into(),
        None => table(&listed, total),
        Some(with_payload) => {
            for (described, Listed { message, .. }) in messages.iter_mut().zip(&listed) {
                described["headers"] = Header::Table(message.headers().cloned().collect()).to_json();
                if with_payload {
                    described["payload"] = output::payload(message).into();
                }
            }
            let fields = |described: &Value| {
                let present = described.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
                output::table(
                    ["", ""],
                    present.map(|(name, value)| {
                        [name.clone(), value.as_str().map_or_else(|| value.to_string(), String::from)]
                    }),
                )
            };
            messages.iter().map(fields).collect::<Vec<_>>().join("\n\n")
        }
    };
    listing.format.report(&json!({"slot": &**target.name, "total": total, "messages": messages}), text);
    Ok(())
}

async fn add(target: &Target<'_>, id: &str, format: &Format) -> Result<()> {
    let (store, started) = (target.held(), Instant::now());
    let filter = Filter { ids: vec![id.into()], ..Filter::default() };
    // The relay records what it waits on a moment after the refusal that it logs.
    let id = loop {
        let blocker = Record::load(&target.sql, target.name).await?.and_then(|record| record.blocker);
        let waiting_on = blocker.and_then(|blocker| blocker.message_id);
        let cause = match waiting_on {
            _ if store.count(&filter).await?.0 > 0 => format!("the message {id} is held already"),
            _ if lock::owner(&target.sql, target.name).await?.is_none() => {
                "no relay is running, and only a relay can set a message aside".into()
            }
            Some(stuck) if stuck.eq_ignore_ascii_case(id) => break stuck,
            Some(stuck) => format!("the relay is waiting on the message {stuck}, not on {id}"),
            None => "the relay is not waiting on any message".into(),
        };
        if started.elapsed() > Duration::from_secs(2) {
            return Err(Failure::operator(cause, "see `outbox-cdc status`"));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    };
    target.record_action("held add", &json!({"id": id})).await?;
    let filter = Filter { ids: vec![id.clone()], closed: true, ..Filter::default() };
    let earlier = store.count(&filter).await?.0;
    let held = output::busy("waiting for the relay", async {
        while store.count(&filter).await?.0 == earlier && started.elapsed() < ADD_PATIENCE {
            // Each time, because a relay that takes over starts with no request.
            store.request(Some(&id)).await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        store.request(None).await?;
        Result::Ok(store.count(&filter).await?.0 > earlier)
    });
    if !held.await? {
        return Err(Failure::operator(
            "the relay has not set the message aside; it may have been delivered after all",
            "see `outbox-cdc status`",
        ));
    }
    let done = format!(
        "The message {} is held and will be retried. Later messages flow, those of its aggregate too.",
        printable(&id)
    );
    format.report(&json!({"slot": &**target.name, "id": id, "held": true}), done);
    Ok(())
}

/// The messages that a change is about, pinned to those held now, with their listing and the plan's JSON.
async fn select(target: &Target<'_>, selection: &Selection) -> Result<(Filter, Vec<Listed>, i64, Value)> {
    if !selection.is_narrowed() && !selection.all {
        return Err(Failure::operator("no messages are selected", "give their ids, --aggregate-id or --all"));
    }
    let (total, newest) = target.held().count(&selection.filter()).await?;
    if total == 0 && !selection.all {
        return Err(no_match());
    }
    let filter = Filter { up_to: Some(newest.unwrap_or_default()), ..selection.filter() };
    let listed = target.held().list(&filter, PLAN_ROWS, false).await?;
    let json =
        json!({"slot": &**target.name, "count": total, "first": listed.iter().map(describe).collect::<Vec<_>>()});
    Ok((filter, listed, total, json))
}

fn agrees(consent: &Consent, json: &Value, plan: &str, question: &str) -> Result<bool> {
    if json["count"] == 0 {
        consent.format.report(json, "No messages are held.");
        return Ok(false);
    }
    consent.ask(json, plan, question)
}

impl Correction {
    fn body(&self, listed: &[Listed]) -> Result<Option<Vec<u8>>> {
        let read = |path: &PathBuf| {
            std::fs::read(path).map_err(|error| {
                Failure::operator(format!("cannot read {}: {error}", path.display()), "correct --payload-file")
            })
        };
        let Some(body) =
            self.payload_file.as_ref().map(read).transpose()?.or(self.payload.clone().map(String::into_bytes))
        else {
            return Ok(None);
        };
        let [Listed { message, .. }] = listed else {
            return Err(Failure::operator(
                "a payload can be corrected for one message at a time",
                "select it by its id",
            ));
        };
        if message.content_type.as_deref() == Some("application/json")
            && let Err(error) = serde_json::from_slice::<&serde_json::value::RawValue>(&body)
        {
            let cause = format!(
                "the message is JSON and the new payload is not (line {}, column {})",
                error.line(),
                error.column()
            );
            return Err(Failure::operator(cause, "correct it, and save it as UTF-8 without a byte order mark"));
        }
        Ok(Some(body))
    }

    fn headers(&self) -> Result<Option<Headers>> {
        match self.headers.as_deref().map(Header::from_json) {
            None => Ok(None),
            Some(Header::Table(headers)) => Ok(Some(headers)),
            Some(_) => Err(Failure::operator("--headers is not a JSON object", "write it as '{\"name\": \"value\"}'")),
        }
    }

    fn redirect(&self, message: &mut Message, default_exchange: &str) -> Result<()> {
        if self.exchange.is_none() && self.routing_key.is_none() {
            return Ok(());
        }
        let current =
            if message.exchange.is_empty() && message.defect.is_some() { default_exchange } else { &message.exchange };
        let exchange = self.exchange.clone().unwrap_or_else(|| current.into());
        let routing_key = self.routing_key.clone().unwrap_or_else(|| message.routing_key.to_string());
        if [&exchange, &routing_key].iter().any(|name| !is_short_text(name) || name.contains('{')) {
            let remedy = "give --exchange and --routing-key as plain names of at most 255 bytes";
            return Err(Failure::operator(format!("{exchange}/{routing_key} is no destination"), remedy));
        }
        message.redirect(&exchange, &routing_key);
        Ok(())
    }
}

async fn retry(target: &Target<'_>, selection: &Selection, correction: Correction, consent: &Consent) -> Result<()> {
    let (filter, mut listed, total, mut json) = select(target, selection).await?;
    let (body, headers, exchange) =
        (correction.body(&listed)?, correction.headers()?, target.stored_definition().exchange);
    let edit = |message: &mut Message| {
        headers.iter().for_each(|headers| message.set_custom_headers(headers.clone()));
        correction.redirect(message, &exchange)
    };
    listed.iter_mut().try_for_each(|held| edit(&mut held.message))?;
    let given = [
        ("payload", body.is_some()),
        ("headers", headers.is_some()),
        ("exchange", correction.exchange.is_some()),
        ("routing key", correction.routing_key.is_some()),
    ];
    let corrected: Vec<&str> = given.into_iter().filter_map(|(part, is_given)| is_given.then_some(part)).collect();
    json["corrected"] = json!(corrected);
    let with = if corrected.is_empty() { String::new() } else { format!(", with a new {}", corrected.join(" and ")) };
    let plan = format!(
        "{}\nRetrying {}{with}. One that is queued still waits for those before it.",
        table(&listed, total),
        output::count(total as u64, "message")
    );
    if !agrees(consent, &json, &plan, "Retry?")? {
        return Ok(());
    }
    let store = target.held();
    let changed = store.change(async {
        if !corrected.is_empty() {
            store.correct(&filter, body.as_deref(), edit).await?;
        }
        json["count"] = store.retry(&filter).await?.into();
        target.record_action("held retry", &json).await
    });
    output::busy("updating", changed).await?;
    let when = if lock::owner(&target.sql, target.name).await?.is_some() {
        "within seconds"
    } else {
        "when it is next started"
    };
    consent.format.report(&json, format!("The relay tries them {when}."));
    Ok(())
}

async fn discard(target: &Target<'_>, selection: &Selection, consent: &Consent) -> Result<()> {
    let (filter, listed, total, mut json) = select(target, selection).await?;
    let plan = format!(
        "{}\nDiscarding {}, which will never be delivered.",
        table(&listed, total),
        output::count(total as u64, "message")
    );
    if !agrees(consent, &json, &plan, "Discard?")? {
        return Ok(());
    }
    let store = target.held();
    let changed = store.change(async {
        json["count"] = store.discard(&filter).await?.into();
        target.record_action("held discard", &json).await
    });
    output::busy("discarding", changed).await?;
    consent.format.report(
        &json,
        format!("Discarded {}. `outbox-cdc held show --closed` has the copies for 7 days.", json["count"]),
    );
    Ok(())
}
