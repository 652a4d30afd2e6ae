//! `outbox-cdc held discard`

use super::selection::{Selection, agrees, select, table};
use crate::{
    cli::{
        output::{self, Consent},
        target::Target,
    },
    outbox::failure::Result,
};

pub async fn run(target: &Target<'_>, selection: &Selection, consent: &Consent) -> Result<()> {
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
