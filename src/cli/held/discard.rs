//! `outbox-cdc held discard`

use super::{change::Change, selection::Selection};
use crate::{
    cli::{output::Consent, target::Target},
    outbox::failure::Result,
};

pub async fn run(target: &Target<'_>, selection: &Selection, consent: &Consent) -> Result<()> {
    let change = Change::select(target, selection).await?;
    if change
        .is_agreed(consent, "Discard?", |count| format!("Discarding {count}, which the relay will never deliver."))?
    {
        let json = change.apply("held discard", async |filter| target.held().discard(filter).await).await?;
        let done = format!("Discarded {}. `outbox-cdc held show --closed` has the copies for 7 days.", json["count"]);
        consent.format.report(&json, done);
    }
    Ok(())
}
