//! `outbox-cdc held discard`

use super::{change::Change, selection::Selection};
use crate::{
    cli::{
        output::{self, Consent},
        target::Target,
    },
    outbox::failure::Result,
};

pub async fn run(target: &Target<'_>, selection: &Selection, consent: &Consent) -> Result<()> {
    let change = Change::select(target, selection).await?;
    if change
        .is_agreed(consent, "Discard?", |count| format!("Discarding {count}, which the relay will never deliver."))?
    {
        let json = change.apply("held discard", async |filter| target.held().discard(filter).await).await?;
        let count = output::count(json["count"].as_u64().unwrap_or_default(), "message");
        let done = format!("Discarded {count}. `outbox-cdc held show --closed` has the copies for 7 days.");
        consent.format.report(&json, done);
    }
    Ok(())
}
