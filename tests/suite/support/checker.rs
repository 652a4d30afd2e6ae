//! The one comparison of what was committed with what arrived.

use std::collections::HashSet;

use super::scene::AGGREGATES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Commit,
    /// Commit order within each aggregate.
    Aggregate,
    Any,
}

/// Panics if a message is lost or invented, or a first copy is out of order. Returns the number of duplicates.
#[track_caller]
pub fn check(committed: &[u64], arrived: &[u64], order: Order) -> usize {
    let mut seen = HashSet::new();
    let first_copies: Vec<u64> = arrived.iter().copied().filter(|number| seen.insert(*number)).collect();
    let expected: HashSet<u64> = committed.iter().copied().collect();
    let sample = |numbers: Vec<&u64>| format!("{}, such as {:?}", numbers.len(), &numbers[..numbers.len().min(10)]);
    assert!(
        expected.is_subset(&seen),
        "lost: {}",
        sample(committed.iter().filter(|number| !seen.contains(number)).collect())
    );
    assert!(seen.is_subset(&expected), "invented: {}", sample(seen.difference(&expected).collect()));
    let lanes = match order {
        Order::Commit => 1,
        Order::Aggregate => AGGREGATES,
        Order::Any => 0,
    };
    for lane in 0..lanes {
        let in_lane = |number: &&u64| *number % lanes == lane;
        let stray =
            committed.iter().filter(in_lane).zip(first_copies.iter().filter(in_lane)).find(|(due, came)| due != came);
        assert!(stray.is_none(), "out of order: (due, came) = {stray:?}");
    }
    arrived.len() - first_copies.len()
}

#[test]
fn the_checker_catches_each_kind_of_fault() {
    assert_eq!(check(&[1, 2, 3], &[1, 2, 1, 3, 2], Order::Commit), 2);
    assert_eq!(check(&[1, 2], &[2, 1], Order::Aggregate), 0);
    let faults: [(&[u64], Order); 4] = [
        (&[1, 2], Order::Any),
        (&[1, 2, 1 + AGGREGATES, 9999], Order::Any),
        (&[2, 1, 1 + AGGREGATES], Order::Commit),
        (&[1 + AGGREGATES, 1, 2], Order::Aggregate),
    ];
    for (arrived, order) in faults {
        assert!(std::panic::catch_unwind(|| check(&[1, 2, 1 + AGGREGATES], arrived, order)).is_err(), "{arrived:?}");
    }
}
