//! Walks the page tables of long mode with the CPU's own checks (Intel SDM volume 3, "Access
//! Rights").

use super::state::{AC, CR0_WP, CR4_PKE, CR4_SMAP, CR4_SMEP, Control, EFER_NXE, State};
use super::{Exit, Need};

pub(super) const PAGE: u64 = 4096;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const LARGE_PAGE: u64 = 1 << 7;
/// On AMD it is reserved in the levels that cannot map a page.
const GLOBAL: u64 = 1 << 8;
const LARGE_PAGE_PAT: u64 = 1 << 12;
/// A frame with reserved bits set is not RAM, so those need no check of their own.
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const KEY_SHIFT: u32 = 59;
const NO_EXECUTE: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    Fetch,
}

pub(super) struct Translation {
    /// The physical address of the 4 KiB page.
    pub(super) frame: u64,
    /// False if the access is allowed only while RFLAGS.AC is set.
    pub(super) may_be_cached: bool,
}

/// Fails if the CPU would fault, or would set an accessed or a dirty bit.
#[inline]
pub(super) fn translate(
    state: &State,
    address: u64,
    access: Access,
    read_entry: impl Fn(u64) -> Option<u64>,
) -> Result<Translation, Exit> {
    let (leaf, frame) = walk(state, address, read_entry).ok_or(Exit::Refused)?;
    let Control { cr0, cr4, efer, .. } = state.control;
    let (is_user, is_user_page) = (state.is_user(), leaf & USER != 0);
    let (crosses_modes, protects_writes) = (is_user_page && !is_user, is_user || cr0 & CR0_WP != 0);
    let is_under_smap = crosses_modes && access != Access::Fetch && cr4 & CR4_SMAP != 0;
    // Each key has a bit that denies access, and one that denies writes.
    let key_denies = match is_user_page && access != Access::Fetch && cr4 & CR4_PKE != 0 {
        true => {
            let pkru = state.extended.as_ref().ok_or(Exit::Needs(Need::Extended))?.pkru;
            pkru >> (2 * (leaf >> KEY_SHIFT & 15))
        }
        false => 0,
    };
    let is_writable = leaf & WRITABLE != 0 && key_denies & 2 == 0;
    let is_allowed = match access {
        Access::Read => true,
        Access::Write => leaf & DIRTY != 0 && (is_writable || !protects_writes),
        Access::Fetch => leaf & NO_EXECUTE == 0 && !(crosses_modes && cr4 & CR4_SMEP != 0),
    };
    let faults = is_user && !is_user_page
        || leaf & NO_EXECUTE != 0 && efer & EFER_NXE == 0
        || is_under_smap && state.system_flags & AC == 0
        || key_denies & 1 != 0;
    match is_allowed && !faults {
        true => Ok(Translation { frame, may_be_cached: !is_under_smap }),
        false => Err(Exit::Refused),
    }
}

/// The last entry, with the rights that all levels together give, and the page's frame.
#[inline]
fn walk(
    state: &State,
    address: u64,
    read_entry: impl Fn(u64) -> Option<u64>,
) -> Option<(u64, u64)> {
    if !state.is_canonical(address) {
        return None;
    }
    let (mut table, mut denied, mut no_execute) = (state.control.cr3 & FRAME, 0, 0);
    for level in (0..state.levels()).rev() {
        let shift = 12 + 9 * level;
        let entry = read_entry(table + (address >> shift & 0x1ff) * 8)?;
        let is_reserved = level > 2 && entry & (LARGE_PAGE | GLOBAL) != 0;
        if !entry & (PRESENT | ACCESSED) != 0 || is_reserved {
            return None;
        }
        denied |= !entry & (WRITABLE | USER);
        no_execute |= entry & NO_EXECUTE;
        table = entry & FRAME;
        if level == 0 || entry & LARGE_PAGE != 0 {
            let within = ((1 << shift) - 1) & FRAME;
            let frame = table & !within | address & within;
            let is_aligned = table & within & !LARGE_PAGE_PAT == 0;
            return is_aligned.then_some((entry & !denied | no_execute, frame));
        }
    }
    None
}
