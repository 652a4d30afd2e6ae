//! The application: concurrent transactions of many sizes, some of which roll back.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use fastrand::Rng;
use postgres::{Client, NoTls};

use super::run::Variant;
use crate::support::insert_with;

/// What the run and its writers share.
#[derive(Default)]
pub struct Pace {
    /// Rows that the writers may have written so far. It grows with each fault, so that faults and writes overlap.
    pub allowed: AtomicU64,
    pub committed: AtomicU64,
    /// The tenants from the oldest to the newest exist.
    pub oldest_tenant: AtomicU64,
    pub newest_tenant: AtomicU64,
    next: AtomicU64,
    is_over: AtomicBool,
}

impl Pace {
    /// The first of that many unused row numbers.
    pub fn take_numbers(&self, count: u64) -> u64 {
        self.next.fetch_add(count, Relaxed) + 1
    }
}

/// Ends the writers when it is dropped, so that a failed run does not hang.
pub struct Ends<'a>(pub &'a Pace);

impl Drop for Ends<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

pub fn write(url: &str, mut random: Rng, pace: &Pace, variant: Variant) {
    while !pace.is_over.load(Relaxed) {
        let Ok(mut client) = Client::connect(url, NoTls) else {
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        while !pace.is_over.load(Relaxed) {
            if pace.committed.load(Relaxed) >= pace.allowed.load(Relaxed) {
                thread::sleep(Duration::from_millis(5));
            } else if transact(&mut client, &mut random, pace, variant).is_err() {
                break;
            }
        }
    }
}

fn transact(client: &mut Client, random: &mut Rng, pace: &Pace, variant: Variant) -> Result<(), postgres::Error> {
    let kind = match variant {
        Variant::Holds => "CASE WHEN n % 97 = 0 THEN 'other.thing' ELSE 'order.confirmed' END",
        _ => "'order.confirmed'",
    };
    let size = if random.u8(..100) == 0 { random.u64(1..500) } else { random.u64(1..20) };
    let first = pace.take_numbers(2 * size);
    client.batch_execute("BEGIN")?;
    if variant == Variant::Tenants {
        let tenant = random.u64(pace.oldest_tenant.load(Relaxed)..=pace.newest_tenant.load(Relaxed));
        client.batch_execute(&format!("SET LOCAL search_path = tenant_{tenant}"))?;
    }
    // In two statements, so that transactions interleave in the WAL.
    for from in [first, first + size] {
        client.batch_execute(&insert_with(from..=from + size - 1, &[("event_type", kind)]))?;
    }
    if variant == Variant::Polled && random.u8(..30) == 0 {
        // A late commit: younger rows are polled meanwhile.
        thread::sleep(Duration::from_millis(random.u64(200..600)));
    }
    if random.u8(..20) == 0 {
        return client.batch_execute("ROLLBACK");
    }
    client.batch_execute("COMMIT")?;
    pace.committed.fetch_add(2 * size, Relaxed);
    Ok(())
}
