//! The few instructions that a walk decodes (Intel SDM volume 2, chapter 2).

use crate::memory::{VirtAddr, VirtualMemory};

/// Without prefixes.
pub(crate) const MAX_CALL_LENGTH: usize = 7;

/// Whether the bytes before `address` can be a near call.
pub(crate) fn follows_call(memory: &impl VirtualMemory, address: u64) -> bool {
    let mut before = [0; MAX_CALL_LENGTH];
    let start = VirtAddr(address.wrapping_sub(before.len() as u64));
    memory.read(start, &mut before).is_some() && ends_with_call(&before)
}

#[inline]
pub(crate) fn ends_with_call(code: &[u8; MAX_CALL_LENGTH]) -> bool {
    (0..code.len()).any(|at| call_length(&code[at..]) == Some(code.len() - at))
}

/// The length of the call (`E8` or `FF /2`) that `code` starts with, without prefixes.
fn call_length(code: &[u8]) -> Option<usize> {
    match *code {
        [0xe8, ..] => Some(5),
        [0xff, modrm, ref rest @ ..] if modrm >> 3 & 7 == 2 => {
            let (mode, operand) = (modrm >> 6, modrm & 7);
            let has_sib = mode != 3 && operand == 4;
            let base = if has_sib { rest.first()? & 7 } else { operand };
            let displacement = match (mode, base) {
                (0, 5) | (2, _) => 4,
                (1, _) => 1,
                _ => 0,
            };
            Some(2 + usize::from(has_sib) + displacement)
        }
        _ => None,
    }
}

/// If the function at `ip` seems not to have set its frame pointer yet, or to have restored its
/// caller's, the number of words above its return address.
pub(super) fn depth_outside_frame(memory: &impl VirtualMemory, ip: u64) -> Option<u64> {
    let mut bytes = [0; 17];
    memory.read(VirtAddr(ip.wrapping_sub(1)), &mut bytes)?;
    let [previous, ref code @ ..] = bytes;
    let mut code = code.as_slice();
    loop {
        code = match code {
            // endbr64, the call that ftrace patches, and the nops that stand in for calls
            [0xf3, 0x0f, 0x1e, 0xfa, rest @ ..]
            | [0xe8, _, _, _, _, rest @ ..]
            | [0x0f, 0x1f, 0x44, 0, 0, rest @ ..]
            | [0x0f, 0x1f, 0, rest @ ..]
            | [0x66, 0x90, rest @ ..] => rest,
            // push %rbp; ret; jmp *%reg
            [0x55 | 0xc3, ..] | [0xff, 0xe0..=0xe7, ..] | [0x41, 0xff, 0xe0..=0xe7, ..] => {
                return Some(0);
            }
            // jmp, after pop %rbp or leave
            [0xe9, ..] if matches!(previous, 0x5d | 0xc9) => return Some(0),
            // mov %rsp, %rbp
            [0x48, 0x89, 0xe5, ..] => return Some(1),
            _ => return None,
        };
    }
}
