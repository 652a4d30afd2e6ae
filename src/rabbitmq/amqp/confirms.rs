//! Pairs the broker's returns, acks and nacks with what was published on one channel. It does no I/O.
//!
//! An ack or a nack names a delivery tag, which counts the channel's publishes from 1. A message that no queue
//! takes is first returned and then acknowledged, so an ack alone proves nothing. The return carries no tag, and
//! can overtake the acks of earlier messages, so it is recognised by the message's id and destination.

use std::{collections::VecDeque, hash::BuildHasher};

use foldhash::quality::RandomState;

use crate::{
    outbox::{
        cursor::Ticket,
        failure::{Failure, Result},
        refusal::{Reason, Refusal},
    },
    rabbitmq::Event,
};

/// All that a return says about which message it is.
#[derive(Clone, Copy, Hash)]
pub struct Identity<'a> {
    pub id: &'a str,
    pub exchange: &'a str,
    pub routing_key: &'a str,
}

/// Which publishes an ack or a nack is about.
#[derive(Clone, Copy, Debug)]
pub enum Tags {
    Only(u64),
    /// This one, and every earlier one that is still unanswered.
    UpTo(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Ack,
    Nack,
}

#[derive(Default)]
pub struct Confirms {
    /// How many publishes have left `pending`. The tag of `pending[n]` is `removed + n + 1`.
    removed: u64,
    /// In the order of publishing. An answered one stays, as `None`, until it is first; the first is never `None`.
    pending: VecDeque<Option<Pending>>,
    hasher: RandomState,
}

struct Pending {
    ticket: Ticket,
    /// Of the identity. A collision can refuse a message that was routed, and cannot pass one that was not.
    hash: u64,
    is_returned: bool,
}

impl Tags {
    pub fn new(tag: u64, is_multiple: bool) -> Self {
        if is_multiple { Self::UpTo(tag) } else { Self::Only(tag) }
    }
}

impl Confirms {
    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Must be called once for each publish on the channel, in order.
    pub fn published(&mut self, ticket: Ticket, identity: Identity<'_>) {
        let hash = self.hasher.hash_one(identity);
        self.pending.push_back(Some(Pending { ticket, hash, is_returned: false }));
    }

    /// Marks every unanswered message with this identity, because any of them may be the one that came back.
    pub fn returned(&mut self, identity: Identity<'_>) -> Result<()> {
        let hash = self.hasher.hash_one(identity);
        let mut is_known = false;
        for pending in self.pending.iter_mut().flatten() {
            if pending.hash == hash {
                pending.is_returned = true;
                is_known = true;
            }
        }
        if is_known { Ok(()) } else { Err(Failure::outage("the broker returned a message that is not in flight")) }
    }

    /// Adds a verdict for each message that this settles. A tag that is not in flight settles nothing.
    pub fn answered(&mut self, tags: Tags, answer: Answer, events: &mut Vec<Event>) {
        let (Tags::Only(tag) | Tags::UpTo(tag)) = tags;
        let Some(last) = self.index_of(tag) else { return };
        let first = match tags {
            Tags::Only(_) => last,
            Tags::UpTo(_) => 0,
        };
        for place in self.pending.range_mut(first..=last) {
            if let Some(pending) = place.take() {
                events.push(pending.verdict(answer));
            }
        }
        while let Some(None) = self.pending.front() {
            self.pending.pop_front();
            self.removed += 1;
        }
    }

    fn index_of(&self, tag: u64) -> Option<usize> {
        let index = usize::try_from(tag.checked_sub(self.removed + 1)?).ok()?;
        (index < self.pending.len()).then_some(index)
    }
}

impl Pending {
    fn verdict(self, answer: Answer) -> Event {
        let refusal = match answer {
            _ if self.is_returned => Refusal::new(Reason::Unroutable, "no queue is bound for it (NO_ROUTE)"),
            Answer::Nack => Refusal::new(Reason::Rejected, "the broker answered with a nack"),
            Answer::Ack => return Event::Acked(self.ticket),
        };
        Event::Refused(self.ticket, refusal)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{prelude::*, sample::Index};

    use super::{Answer::*, Reason::*, Tags::*, *};

    fn identity(id: &str) -> Identity<'_> {
        Identity { id, exchange: "outbox", routing_key: "order.confirmed" }
    }

    /// The tickets are 10, 20, 30 and so on, so that none is taken for a tag.
    fn with_published(ids: &[&str]) -> Confirms {
        let mut confirms = Confirms::default();
        for (tag, id) in (1..).zip(ids) {
            confirms.published(tag * 10, identity(id));
        }
        confirms
    }

    /// Each settled ticket, with the reason if it was refused.
    fn verdicts(confirms: &mut Confirms, tags: Tags, answer: Answer) -> Vec<(Ticket, Option<Reason>)> {
        let mut events = Vec::new();
        confirms.answered(tags, answer, &mut events);
        let verdict = |event| match event {
            Event::Acked(ticket) => (ticket, None),
            Event::Refused(ticket, refusal) => (ticket, Some(refusal.reason)),
            other => panic!("{other:?} is no verdict"),
        };
        events.into_iter().map(verdict).collect()
    }

    #[test]
    fn a_multiple_ack_leaves_an_earlier_nack_standing() {
        let mut confirms = with_published(&["a", "b", "c", "d"]);
        assert_eq!(verdicts(&mut confirms, Only(2), Nack), [(20, Some(Rejected))]);
        assert_eq!(verdicts(&mut confirms, UpTo(3), Ack), [(10, None), (30, None)]);
        assert!(!confirms.is_empty());
        assert_eq!(verdicts(&mut confirms, UpTo(4), Nack), [(40, Some(Rejected))]);
        assert!(confirms.is_empty());
    }

    #[test]
    fn a_return_that_overtakes_earlier_acks_refuses_its_own_message_alone() {
        let mut confirms = with_published(&["a", "b", "c"]);
        confirms.returned(identity("b")).unwrap();
        assert_eq!(verdicts(&mut confirms, UpTo(3), Ack), [(10, None), (20, Some(Unroutable)), (30, None)]);
    }

    #[test]
    fn a_return_refuses_every_copy_with_its_id_and_destination_and_no_other() {
        let mut confirms = with_published(&["a", "a"]);
        confirms.published(30, Identity { routing_key: "other", ..identity("a") });
        confirms.published(40, Identity { exchange: "other", ..identity("a") });
        confirms.returned(identity("a")).unwrap();
        confirms.published(50, identity("a"));
        let expected = [(10, Some(Unroutable)), (20, Some(Unroutable)), (30, None), (40, None), (50, None)];
        assert_eq!(verdicts(&mut confirms, UpTo(5), Ack), expected);
    }

    #[test]
    fn a_return_of_a_message_that_is_not_in_flight_ends_the_connection() {
        let mut confirms = with_published(&["a", "b"]);
        verdicts(&mut confirms, Only(2), Ack);
        assert!(confirms.returned(identity("b")).unwrap_err().is_transient());
    }

    #[test]
    fn a_tag_that_is_not_in_flight_settles_nothing() {
        let mut confirms = with_published(&["a", "b", "c"]);
        verdicts(&mut confirms, Only(1), Ack);
        verdicts(&mut confirms, Only(3), Nack);
        for tags in [Only(0), UpTo(0), Only(1), UpTo(1), Only(3), Only(4), UpTo(4), UpTo(u64::MAX)] {
            assert_eq!(verdicts(&mut confirms, tags, Ack), [], "{tags:?}");
        }
        assert_eq!(verdicts(&mut confirms, Only(2), Ack), [(20, None)]);
    }

    #[derive(Clone, Debug)]
    enum Step {
        Publish { id: u8 },
        Return(Index),
        Answer { which: Index, is_multiple: bool, is_ack: bool },
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => (0..12u8).prop_map(|id| Step::Publish { id }),
            1 => any::<Index>().prop_map(Step::Return),
            2 => any::<(Index, bool, bool)>()
                .prop_map(|(which, is_multiple, is_ack)| Step::Answer { which, is_multiple, is_ack }),
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// The model is a map from each unanswered tag to its id, and whether that id has come back since.
        #[test]
        fn the_pairing_agrees_with_a_naive_model(steps in prop::collection::vec(step(), 0..200)) {
            let mut confirms = Confirms::default();
            let mut model: BTreeMap<u64, (String, bool)> = BTreeMap::new();
            let mut last_tag = 0;
            for step in steps {
                let unanswered: Vec<u64> = model.keys().copied().collect();
                match step {
                    Step::Publish { id } => {
                        last_tag += 1;
                        confirms.published(last_tag * 10, identity(&id.to_string()));
                        model.insert(last_tag, (id.to_string(), false));
                    }
                    _ if unanswered.is_empty() => {}
                    Step::Return(which) => {
                        let returned = model[which.get(&unanswered)].0.clone();
                        confirms.returned(identity(&returned)).unwrap();
                        for (id, is_returned) in model.values_mut() {
                            *is_returned |= *id == returned;
                        }
                    }
                    Step::Answer { which, is_multiple, is_ack } => {
                        let named = *which.get(&unanswered);
                        let mut expected = Vec::new();
                        for tag in unanswered.into_iter().filter(|tag| *tag == named || is_multiple && *tag < named) {
                            let (_, is_returned) = model.remove(&tag).unwrap();
                            let reason = if is_returned { Some(Unroutable) } else { (!is_ack).then_some(Rejected) };
                            expected.push((tag * 10, reason));
                        }
                        let answer = if is_ack { Ack } else { Nack };
                        prop_assert_eq!(verdicts(&mut confirms, Tags::new(named, is_multiple), answer), expected);
                    }
                }
                prop_assert_eq!(confirms.is_empty(), model.is_empty());
            }
        }
    }
}
