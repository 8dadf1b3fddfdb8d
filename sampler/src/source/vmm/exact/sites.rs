//! The blocks that have run, each under one stack, and how often.
//!
//! A block that has run before costs one lookup here. Its hits become samples of its instructions
//! only when the table is emptied.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tprof_machine::Block;
use tprof_profile::Apart;

use super::call_tree::NodeId;
use crate::ring::PackedFrame;

const SITES: usize = 50_000;
const RECENT: usize = 1 << 14;

/// A block, the place that it has led to, its stack, its mode and whose it is.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct SiteKey {
    block: u64,
    target: u64,
    context: u64,
}

impl SiteKey {
    /// `None` for a block that cannot be told from others.
    #[inline]
    pub(super) fn new(block: &Block, callers: NodeId, apart: Option<Apart>) -> Option<Self> {
        let owner = apart.map_or(0, |it| 1 + it as u64) << 1 | u64::from(block.is_user);
        Some(Self {
            block: block.id()?,
            target: block.target,
            context: owner << 32 | callers.bits(),
        })
    }

    #[inline]
    fn slot(&self) -> usize {
        let hash = FxBuildHasher.hash_one(self.block ^ self.target ^ self.context << 40);
        usize::try_from(hash % RECENT as u64).unwrap_or_default()
    }
}

pub(super) struct Site {
    /// `None` if it is never to be found again.
    pub(super) key: Option<SiteKey>,
    pub(super) hits: u64,
    /// For a call or a system call: the frame that it adds, and the stack that results.
    pub(super) pushed: Option<(PackedFrame, NodeId)>,
    /// The function that it enters, if any.
    pub(super) entered: Option<PackedFrame>,
    /// How often it has done that with this stack as the result, and that is not counted yet.
    pub(super) entries: (NodeId, u64),
    /// Its first instruction.
    pub(super) leaf: PackedFrame,
    pub(super) callers: NodeId,
    pub(super) apart: Option<Apart>,
    pub(super) block: Block,
}

/// Its tables are allocated at the start.
pub(super) struct Sites {
    sites: Vec<Site>,
    indices: FxHashMap<SiteKey, usize>,
    /// Guesses that are quicker than `indices`.
    recent: Box<[usize; RECENT]>,
}

impl Sites {
    pub(super) fn new() -> Self {
        Self {
            sites: Vec::with_capacity(SITES),
            indices: FxHashMap::with_capacity_and_hasher(SITES, FxBuildHasher),
            recent: Box::new([0; RECENT]),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.sites.len() == SITES
    }

    #[inline]
    pub(super) fn find(&mut self, key: SiteKey) -> Option<usize> {
        let guess = &mut self.recent[key.slot()];
        if self.sites.get(*guess).is_none_or(|site| site.key != Some(key)) {
            *guess = *self.indices.get(&key)?;
        }
        Some(*guess)
    }

    pub(super) fn add(&mut self, site: Site) -> usize {
        if let Some(key) = site.key {
            self.indices.insert(key, self.sites.len());
        }
        self.sites.push(site);
        self.sites.len() - 1
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Site> {
        self.indices.clear();
        self.sites.drain(..)
    }
}

impl Index<usize> for Sites {
    type Output = Site;

    #[inline]
    fn index(&self, index: usize) -> &Site {
        &self.sites[index]
    }
}

impl IndexMut<usize> for Sites {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Site {
        &mut self.sites[index]
    }
}
