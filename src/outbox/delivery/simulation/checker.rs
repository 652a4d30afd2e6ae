//! What really happened to each row, and the promises that are checked against it.

use super::plan::Plan;
use crate::outbox::{
    cursor::Checkpoint,
    delivery::{Outcome, Policy},
};

#[derive(Clone, Debug, Default)]
pub struct Facts {
    arrivals: u32,
    /// The relay has been told so.
    pub is_acked: bool,
    /// The relay has been told of a return that the operator allows.
    pub is_unrouted: bool,
    pub has_copy: bool,
    has_receipt: bool,
    /// Later messages of its aggregate may pass it.
    pub may_be_passed: bool,
    /// A fault has left the relay without a record of whether it arrived.
    pub may_repeat: bool,
}

pub struct Checker {
    pub rows: Vec<Facts>,
}

impl Checker {
    pub fn new(plan: &Plan) -> Self {
        let facts = plan.rows.iter().map(|row| Facts {
            may_be_passed: row.message.is_left_out || row.message.scheduled_for.is_some(),
            ..Facts::default()
        });
        Self { rows: facts.collect() }
    }

    /// Only two settings give up the order, and only around a message that is refused.
    pub fn refused(&mut self, plan: &Plan, row: usize) {
        let is_pipelined = plan.rules.max_in_flight_per_aggregate > 1 && !plan.rules.to_stream;
        self.rows[row].may_be_passed |= is_pipelined || plan.rules.policy == Policy::HoldMessage;
    }

    pub fn arrived(&mut self, plan: &Plan, row: usize) {
        let message = &plan.rows[row].message;
        self.rows[row].arrivals += 1;
        assert!(self.rows[row].arrivals == 1 || self.rows[row].may_repeat, "row {row} is repeated without a fault");
        if message.aggregate_id.is_none() || message.scheduled_for.is_some() {
            return;
        }
        for (earlier, facts) in self.rows[..row].iter().enumerate() {
            let is_owed = facts.arrivals == 0 && !facts.may_be_passed;
            assert!(
                !is_owed || plan.rows[earlier].message.aggregate_id != message.aggregate_id,
                "out of order: row {row} has passed row {earlier} of its aggregate"
            );
        }
    }

    pub fn receipt_written(&mut self, plan: &Plan, row: usize, outcome: Outcome) {
        let facts = &mut self.rows[row];
        let is_true = match outcome {
            // A stream also acknowledges what it drops, which loses nothing if there is a held copy.
            Outcome::Published => facts.is_acked && (facts.arrivals > 0 || facts.has_copy),
            Outcome::Unrouted => facts.is_unrouted,
            Outcome::LeftOut => plan.rows[row].message.is_left_out,
            Outcome::Held => false,
        };
        assert!(is_true, "a false receipt: row {row} is not {outcome:?}");
        facts.has_receipt = true;
    }

    /// The WAL before a recorded position is never read again.
    pub fn check_position(&self, plan: &Plan, position: Checkpoint) {
        for (row, facts) in self.rows.iter().enumerate() {
            let is_passed = plan.rows[row].commit <= position.lsn;
            assert!(!is_passed || facts.has_receipt || facts.has_copy, "{position:?} passes the unsettled row {row}");
        }
    }

    pub fn check_end(&self, plan: &Plan) {
        for (row, facts) in self.rows.iter().enumerate() {
            let is_left_out = plan.rows[row].message.is_left_out;
            assert!(facts.arrivals > 0 || facts.is_unrouted || is_left_out, "row {row} is lost");
            assert!(facts.has_receipt, "row {row} has no receipt");
        }
    }
}
