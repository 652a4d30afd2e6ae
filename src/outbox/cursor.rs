//! Decides which WAL position may be confirmed.
//!
//! ```text
//!   tickets       1   2        3            4   5
//!   checkpoints           C1       C2  K            C3       C a commit, K a keepalive
//!   settled       x   x        .            x   x
//!                         ^ confirmable: C3 waits for ticket 3, though its own messages are settled
//! ```
//!
//! Postgres never resends what was confirmed. So a checkpoint is yielded only when every ticket
//! issued before it is settled, and [`Confirmable`] can be made nowhere else.

use std::collections::VecDeque;

use super::lsn::Lsn;

/// A message's number in the order of reading.
pub type Ticket = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkpoint {
    pub lsn: Lsn,
    /// How many messages the source had numbered at this point.
    pub count: u64,
}

/// A checkpoint with nothing unsettled before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Confirmable(Checkpoint);

impl Confirmable {
    pub fn checkpoint(self) -> Checkpoint {
        self.0
    }

    pub fn lsn(self) -> Lsn {
        self.0.lsn
    }
}

#[derive(Debug)]
pub struct Cursor {
    /// Every ticket below this one is settled.
    oldest: Ticket,
    /// One flag for each ticket from `oldest` on. The first is always false.
    settled: VecDeque<bool>,
    /// Rising checkpoints, each with the first ticket that comes after it.
    waiting: VecDeque<(Ticket, Checkpoint)>,
    reached: Checkpoint,
    in_transaction: bool,
}

impl Cursor {
    pub fn starting_at(start: Checkpoint) -> Self {
        Self { oldest: 0, settled: VecDeque::new(), waiting: VecDeque::new(), reached: start, in_transaction: false }
    }

    pub fn issue(&mut self) -> Ticket {
        self.settled.push_back(false);
        self.next_ticket() - 1
    }

    pub fn settle(&mut self, ticket: Ticket) {
        if let Some(flag) = ticket.checked_sub(self.oldest).and_then(|index| self.settled.get_mut(index as usize)) {
            *flag = true;
        }
        while self.settled.pop_front_if(|settled| *settled).is_some() {
            self.oldest += 1;
        }
        self.advance();
    }

    pub fn begin(&mut self) {
        self.in_transaction = true;
    }

    pub fn commit(&mut self, end: Checkpoint) {
        self.in_transaction = false;
        self.reach(end);
    }

    /// The source has handed over everything up to here. Inside a transaction that claim is ignored:
    /// the rest of its messages have no tickets yet.
    pub fn reach(&mut self, checkpoint: Checkpoint) {
        let newest = self.waiting.back().map_or(self.reached, |(_, newest)| *newest);
        if self.in_transaction || checkpoint <= newest {
            return;
        }
        let next = self.next_ticket();
        // Checkpoints with no ticket between them are reached together, so the queue is bounded by the tickets.
        self.waiting.pop_back_if(|(after, _)| *after == next);
        self.waiting.push_back((next, checkpoint));
        self.advance();
    }

    pub fn in_transaction(&self) -> bool {
        self.in_transaction
    }

    pub fn confirmable(&self) -> Confirmable {
        Confirmable(self.reached)
    }

    fn next_ticket(&self) -> Ticket {
        self.oldest + self.settled.len() as u64
    }

    fn advance(&mut self) {
        let oldest = self.oldest;
        while let Some((_, checkpoint)) = self.waiting.pop_front_if(|(after, _)| *after <= oldest) {
            self.reached = checkpoint;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Begin,
        Row,
        Commit(u64),
        /// May point backwards, as a walsender's first keepalives do.
        Keepalive(i64),
        Settle(prop::sample::Index),
    }

    /// The whole history, searched from the start for every answer.
    enum Logged {
        Ticket { settled: bool },
        Checkpoint(Lsn),
    }

    fn naive(log: &[Logged], start: Lsn) -> Lsn {
        let safe = log.iter().take_while(|entry| !matches!(entry, Logged::Ticket { settled: false }));
        safe.filter_map(|entry| if let Logged::Checkpoint(lsn) = entry { Some(*lsn) } else { None })
            .fold(start, Lsn::max)
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            1 => Just(Step::Begin),
            3 => Just(Step::Row),
            1 => (1..50u64).prop_map(Step::Commit),
            2 => (-20..50i64).prop_map(Step::Keepalive),
            5 => any::<prop::sample::Index>().prop_map(Step::Settle),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_cursor_agrees_with_a_naive_model(steps in prop::collection::vec(step(), 0..200)) {
            let at = |lsn| Checkpoint { lsn: Lsn(lsn), count: 0 };
            let mut cursor = Cursor::starting_at(at(1000));
            let (mut log, mut unsettled, mut wal, mut open) = (Vec::new(), Vec::new(), 1000u64, false);
            for step in steps {
                match step {
                    Step::Begin => {
                        open = true;
                        cursor.begin();
                    }
                    Step::Row => {
                        unsettled.push((cursor.issue(), log.len()));
                        log.push(Logged::Ticket { settled: false });
                    }
                    Step::Commit(bytes) => {
                        (wal, open) = (wal + bytes, false);
                        cursor.commit(at(wal));
                        log.push(Logged::Checkpoint(Lsn(wal)));
                    }
                    Step::Keepalive(offset) => {
                        let position = wal.saturating_add_signed(offset);
                        wal = wal.max(position);
                        cursor.reach(at(position));
                        if !open {
                            log.push(Logged::Checkpoint(Lsn(position)));
                        }
                    }
                    Step::Settle(_) if unsettled.is_empty() => {}
                    Step::Settle(which) => {
                        let (ticket, index) = unsettled.swap_remove(which.index(unsettled.len()));
                        cursor.settle(ticket);
                        log[index] = Logged::Ticket { settled: true };
                    }
                }
                prop_assert_eq!(cursor.confirmable().lsn(), naive(&log, Lsn(1000)));
                prop_assert!(cursor.waiting.len() <= cursor.settled.len());
            }
        }
    }
}
