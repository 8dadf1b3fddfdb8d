//! The function that a tree is about, and suggestions for a misspelt one.

use crate::calls::{CallTree, Recursion};
use crate::{Profile, printable};

const SUGGESTIONS: usize = 3;
/// Edit distance takes the product of two lengths, so only the start of a name is compared.
const COMPARED_CHARS: usize = 64;

/// A request for a tree in place of rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Focus {
    /// The name of the function at the root, real or inlined.
    pub symbol: String,
    /// Which way the tree grows.
    pub direction: Direction,
}

/// Which way a tree grows from its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    /// Outwards, to the functions that called it.
    Callers,
    /// Inwards, to the functions that it called.
    Callees,
}

#[derive(Debug, thiserror::Error)]
#[error("no stack has a function called `{}`; {}", printable(.symbol), advice(.nearest))]
pub struct UnknownSymbol {
    symbol: String,
    nearest: Vec<String>,
}

fn advice(nearest: &[String]) -> String {
    let quoted: Vec<_> = nearest.iter().map(|name| format!("`{}`", printable(name))).collect();
    match quoted.is_empty() {
        true => "`--format folded` shows the names that there are".to_owned(),
        false => format!("did you mean {}?", quoted.join(" or ")),
    }
}

impl Focus {
    /// The tree of `symbol`'s callers or callees.
    pub fn new(direction: Direction, symbol: impl Into<String>) -> Self {
        Self { symbol: symbol.into(), direction }
    }

    /// Checks that `profile` has the function. If it has not, its tree is empty.
    pub fn check(&self, profile: &Profile) -> Result<(), UnknownSymbol> {
        let names = CallTree::new(profile, Recursion::Keep, |routine| routine.name).functions;
        if names.contains(&self.symbol.as_str()) {
            return Ok(());
        }
        Err(UnknownSymbol { symbol: self.symbol.clone(), nearest: nearest(&self.symbol, &names) })
    }
}

/// The closest names that hold `wanted`, or differ from it in at most a third of its letters.
fn nearest(wanted: &str, names: &[&str]) -> Vec<String> {
    let start = |name: &str| name.chars().take(COMPARED_CHARS).collect::<String>();
    let wanted = start(&wanted.to_lowercase());
    let most = wanted.len().div_ceil(3);
    let score = |name: &&str| {
        let lower = name.to_lowercase();
        let distance = strsim::osa_distance(&wanted, &start(&lower));
        (distance <= most || lower.contains(&wanted)).then(|| (distance, name.to_string()))
    };
    let mut near: Vec<_> = names.iter().filter_map(score).collect();
    near.sort_unstable();
    near.into_iter().take(SUGGESTIONS).map(|(_, name)| name).collect()
}
