//! The real binary against real servers. `scripts/test` puts the servers' programs on PATH.

mod broker;
mod bulk;
mod chaos;
mod connections;
mod cursor;
mod delivery;
mod doctor;
mod failover;
mod first_start;
mod guest;
mod held;
mod inputs;
mod links;
mod marks;
mod metrics;
mod migrations;
mod operating;
mod order;
mod outages;
mod overtaking;
mod polling;
mod prune;
mod random_migrations;
mod receipts;
mod recipes;
mod replay;
mod reset;
mod reused_ids;
mod scheduled;
mod shaping;
mod shards;
mod slot;
mod starting;
mod streams;
mod support;
mod tables;
mod tenants;
mod upgrade;
mod verify;

#[test]
fn every_test_that_the_docs_cite_exists() {
    let read = |pattern: &str| {
        let mut concatenate = std::process::Command::new("bash");
        support::process::run(
            concatenate
                .args(["-O", "globstar", "-c", &format!("cat {pattern}")])
                .current_dir(support::process::project("")),
        )
    };
    let (docs, code) = (read("docs/*.md"), read("src/**/*.rs tests/**/*.rs"));
    let is_test_name = |word: &&str| {
        word.matches('_').count() > 5
            && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_')
    };
    let cited: Vec<&str> =
        docs.split('`').filter(is_test_name).filter(|word| !word.starts_with("outbox_cdc_")).collect();
    assert!(cited.len() > 50);
    cited.iter().for_each(|name| assert!(code.contains(&format!("fn {name}(")), "{name} is cited, and does not exist"));
}
