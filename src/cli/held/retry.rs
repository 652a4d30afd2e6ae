//! `outbox-cdc held retry`

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{change::Change, selection::Selection};
use crate::{
    cli::{output::Consent, target::Target},
    net::text_file,
    outbox::{
        failure::{Failure, Result},
        headers::{Header, Headers, is_short_text},
        message::{Message, Part},
    },
    postgres::{
        lock,
        state::held::{Filter, Listed},
    },
};

#[derive(clap::Args)]
pub struct Correction {
    /// Replace the payload of the one selected message
    #[arg(long, value_name = "TEXT")]
    payload: Option<String>,
    /// The same, from a file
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

impl Correction {
    fn body(&self, listed: &[Listed]) -> Result<Option<Vec<u8>>> {
        let body = match (&self.payload_file, &self.payload) {
            (Some(path), _) => read_payload(path, listed)?,
            (None, Some(text)) => text.clone().into_bytes(),
            (None, None) => return Ok(None),
        };
        let [Listed { message, .. }] = listed else {
            return Err(Failure::operator(
                "a payload can be corrected for one message at a time",
                "select it by its id",
            ));
        };
        if is_json(message)
            && let Err(error) = serde_json::from_slice::<&serde_json::value::RawValue>(&body)
        {
            let cause = format!(
                "the message is JSON and the new payload is not (line {}, column {})",
                error.line(),
                error.column()
            );
            return Err(Failure::operator(cause, "correct it"));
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

fn is_json(message: &Message) -> bool {
    message.content_type.as_deref() == Some("application/json") && message.content_encoding.is_none()
}

/// JSON is text, which an editor may have saved in its own way. Any other payload is taken byte for byte.
fn read_payload(path: &Path, listed: &[Listed]) -> Result<Vec<u8>> {
    let unreadable = |cause: &dyn Display| {
        Failure::operator(format!("cannot read {}: {cause}", path.display()), "correct --payload-file")
    };
    if !listed.iter().all(|held| is_json(&held.message)) {
        return std::fs::read(path).map_err(|error| unreadable(&error));
    }
    let text = text_file::read(path).map_err(|error| unreadable(&error))?;
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(unreadable(&"it is not UTF-8").with_remedy("save it as UTF-8, and write U+FFFD itself as \\ufffd"));
    }
    Ok(text.into_bytes())
}

pub async fn run(target: &Target<'_>, selection: &Selection, correction: Correction, consent: &Consent) -> Result<()> {
    let mut change = Change::select(target, selection).await?;
    let (body, headers, exchange) =
        (correction.body(&change.listed)?, correction.headers()?, target.stored_definition().exchange);
    let edit = |message: &mut Message| {
        if let Some(headers) = &headers {
            message.set_custom_headers(headers.clone());
        }
        if body.is_some() {
            message.cure(Part::Payload);
        }
        correction.redirect(message, &exchange)
    };
    change.listed.iter_mut().try_for_each(|held| edit(&mut held.message))?;
    let given = [
        ("payload", body.is_some()),
        ("headers", headers.is_some()),
        ("exchange", correction.exchange.is_some()),
        ("routing key", correction.routing_key.is_some()),
    ];
    let corrected: Vec<&str> = given.into_iter().filter_map(|(part, is_given)| is_given.then_some(part)).collect();
    change.json["corrected"] = json!(corrected);
    change.json["exchange"] = json!(correction.exchange);
    change.json["routing_key"] = json!(correction.routing_key);
    let paused_type = change.paused_type.clone();
    let unpausing = if paused_type.is_some() { " New messages of this type flow again." } else { "" };
    let with = if corrected.is_empty() { String::new() } else { format!(", with a new {}", corrected.join(" and ")) };
    let plan = |count| {
        format!("Retrying {count}{with}. One that is queued or parked still waits for those before it.{unpausing}")
    };
    if !change.is_agreed(consent, "Retry?", plan)? {
        return Ok(());
    }
    let retry = async |filter: &Filter| {
        if !corrected.is_empty() {
            target.held().correct(filter, body.as_deref(), edit).await?;
        }
        let Some(kind) = &paused_type else { return target.held().retry(filter).await };
        // Those that were set aside while the question was open must not stay behind.
        target.held().unpause(kind).await?;
        target.held().retry(&Filter { up_to: None, ..filter.clone() }).await
    };
    let json = change.apply("held retry", retry).await?;
    let when = if lock::owner(&target.sql, target.name).await?.is_some() {
        "within seconds"
    } else {
        "when it is next started"
    };
    consent.format.report(&json, format!("The relay tries them {when}."));
    Ok(())
}
