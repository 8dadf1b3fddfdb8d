//! What the code of a function shows of its frame, against what its compiler wrote down.

use std::fs;
use std::path::Path;

use super::shell;
use crate::bytes::slice_at;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::x86_64::lookahead::Lookahead;
use crate::user::arm32::Path as Arm32Path;

const SP: u32 = 0x7000_0000;

/// A library at address 0, and a stack in which every word is 1.
struct Memory<'a>(&'a [u8]);

impl VirtualMemory for Memory<'_> {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let (bytes, at) = if at.0 < SP.into() { (self.0, at.0) } else { (&[1, 0, 0, 0][..], 0) };
        into.copy_from_slice(slice_at(bytes, at, into.len() as u64)?);
        Some(())
    }
}

/// The address of each instruction, and the register and distance that `readelf` gives for its CFA.
fn frames(folder: &Path, tools: &str) -> Vec<(u64, String, u64)> {
    let text = |command: String| String::from_utf8(shell(folder, &command)).unwrap();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (mut rows, mut functions) = (std::collections::BTreeMap::new(), Vec::new());
    for line in text(format!("{tools}readelf --debug-dump=frames-interp f")).lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        if let Some((start, end)) = line.split_once("pc=").and_then(|it| it.1.split_once("..")) {
            functions.push(hex(start).unwrap()..hex(end).unwrap());
            rows.insert(hex(start).unwrap(), None);
        } else if let [address, rule, ..] = words[..]
            && let Some(address) = hex(address).filter(|_| !line.contains("CIE"))
        {
            let rule = rule.split_once('+').map(|it| (it.0.to_owned(), it.1.parse().unwrap()));
            rows.insert(address, rule);
        }
    }
    let listing = text(format!("{tools}objdump -d -j .text --no-show-raw-insn f"));
    let is_instruction =
        |it: &&str| !["nop", "xchg", "\t.", "0x0(%"].iter().any(|no| it.contains(no));
    let addresses = listing.lines().filter(is_instruction);
    let addresses = addresses.filter_map(|line| hex(line.split_once(':')?.0.trim()));
    let frame = |address: u64| {
        functions.iter().find(|it| it.contains(&address))?;
        let (register, distance) = rows.range(..=address).next_back()?.1.clone()?;
        Some((address, register, distance))
    };
    addresses.filter_map(frame).collect()
}

/// `caller_sp` is asked for each instruction whose frame counts from the stack pointer.
fn check(tools: &str, flags: &str, caller_sp: impl Fn(&Memory<'_>, u64) -> Option<u64>) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("f.c"), include_str!("frames.c")).unwrap();
    let build = format!("{tools}gcc -g -shared -fPIC -nostdlib {flags} f.c -o f; cat f");
    let file = shell(folder.path(), &build);
    let mut frames = frames(folder.path(), tools);
    frames.retain(|it| ["rsp", "esp", "r13"].contains(&it.1.as_str()));
    let answer = |it: &(u64, String, u64)| {
        Some((it.0, caller_sp(&Memory(&file), it.0)?.wrapping_sub(SP.into()), it.2))
    };
    let answers: Vec<_> = frames.iter().filter_map(answer).collect();
    let wrong: Vec<_> = answers.iter().filter(|it| it.1 != it.2).collect();
    println!("{flags}: {} answers for {} instructions", answers.len(), frames.len());
    assert!(wrong.is_empty(), "{flags}: {wrong:x?}");
    // A jump through a table, and a frame of varying size, give no answer.
    assert!(answers.len() > 50 && answers.len() * 10 >= frames.len() * 9, "{flags}: {answers:x?}");
}

#[test]
fn x86_code_shows_its_frame_past_calls() {
    for (bits, flags) in [(64, "-O2"), (64, "-Os"), (32, "-m32 -O2")] {
        check("", flags, |memory, address| {
            let frame = Frame { address: VirtAddr(address), is_return: false };
            let exit = Lookahead { memory, bits }.far_exit(frame).filter(|it| it.is_certain)?;
            Some(exit.with_sp(SP.into()).sp + u64::from(bits / 8))
        });
    }
}

#[test]
fn arm_code_shows_its_frame_in_both_instruction_sets() {
    for (thumb, flags) in [(1, "-mthumb -O2"), (1, "-mthumb -Os"), (0, "-marm -O2")] {
        check("arm-linux-gnueabihf-", flags, |memory, address| {
            let pc = u32::try_from(address).unwrap() | thumb;
            let start = Arm32Path::new(pc, [None, None, Some(SP), Some(1)]);
            start.read_on(memory, |_| true)?.get(13).map(u64::from)
        });
    }
}
