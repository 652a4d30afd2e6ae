//! Routing key patterns, with the meaning that they have in a topic exchange's bindings.

/// `*` stands for one dot-separated word and `#` for any number of them.
pub fn matches(pattern: &str, key: &str) -> bool {
    let words: Vec<&str> = key.split('.').collect();
    // `reachable[n]`: the pattern so far can account for exactly the first n words.
    let mut reachable = vec![false; words.len() + 1];
    reachable[0] = true;
    for part in pattern.split('.') {
        if part == "#" {
            let first = reachable.iter().position(|reached| *reached).unwrap_or(reachable.len());
            reachable[first..].fill(true);
        } else {
            for (index, word) in words.iter().enumerate().rev() {
                reachable[index + 1] = reachable[index] && (part == "*" || part == *word);
            }
            reachable[0] = false;
        }
    }
    reachable[words.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_topic_bindings_do() {
        for (pattern, key) in [("#", ""), ("#", "a.b"), ("a.*", "a.b"), ("a.#", "a"), ("#.c", "a.b.c"), ("a", "a")] {
            assert!(matches(pattern, key), "{pattern} {key}");
        }
        for (pattern, key) in [("a.*", "a.b.c"), ("a.*", "a"), ("a", "ab"), ("b.#", "a.b"), ("*", "a.b")] {
            assert!(!matches(pattern, key), "{pattern} {key}");
        }
    }
}
