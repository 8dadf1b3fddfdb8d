//! Decodes a batch, with a fast path for its samples and stacks.
//!
//! Those are nearly all of a long profile, and a general decoder spends most of its time on finding
//! out which field comes next. So one that has only the usual fields, in the order of their tags,
//! is read here. Every other record, and so every malformed one, is left to `prost`.

use prost::{DecodeError, Message, decode_length_delimiter};

use crate::{Batch, Sample, Stack};

// A key is a field's tag above three bits of wire type.
const VARINT: u8 = 0;
const DELIMITED: u8 = 2;
const STACK_KEY: u8 = 8 << 3 | DELIMITED;
const SAMPLE_KEY: u8 = 9 << 3 | DELIMITED;
/// Set in each byte of a varint but its last.
const MORE: u8 = 0x80;
/// Few samples are shorter.
const SAMPLE_BYTES: usize = 14;

pub fn batch(mut bytes: &[u8]) -> Result<Batch, DecodeError> {
    let mut batch = Batch::default();
    while !bytes.is_empty() {
        bytes = if let Some((sample, rest)) = plain(bytes, SAMPLE_KEY, take_sample) {
            if batch.samples.is_empty() {
                batch.samples.reserve(bytes.len() / SAMPLE_BYTES);
            }
            batch.samples.push(sample);
            rest
        } else if let Some((stack, rest)) = plain(bytes, STACK_KEY, take_stack) {
            batch.stacks.push(stack);
            rest
        } else {
            let (record, rest) = split_record(bytes).unwrap_or((bytes, &[]));
            batch.merge(record)?;
            rest
        };
    }
    Ok(batch)
}

/// Splits the first record from the rest, if it has a one-byte key and a length.
fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (_, mut body) = bytes.split_first().filter(|(key, _)| *key & (MORE | 7) == DELIMITED)?;
    let length = decode_length_delimiter(&mut body).ok()?;
    bytes.split_at_checked((bytes.len() - body.len()).checked_add(length)?)
}

/// The first record and what follows it, if it has this `key` and `take` takes all of it.
fn plain<T>(bytes: &[u8], key: u8, take: impl Fn(&mut &[u8]) -> Option<T>) -> Option<(T, &[u8])> {
    let [length @ ..MORE, rest @ ..] = bytes.strip_prefix(&[key])? else { return None };
    let (mut fields, rest) = rest.split_at_checked(usize::from(*length))?;
    let record = take(&mut fields)?;
    fields.is_empty().then_some((record, rest))
}

fn take_sample(fields: &mut &[u8]) -> Option<Sample> {
    let time_ns = take_field(fields, 1).unwrap_or(0);
    let cpu = take_field(fields, 2).unwrap_or(0).try_into().ok()?;
    let event = take_field(fields, 3).unwrap_or(0).try_into().ok()?;
    let stack = take_field(fields, 4).unwrap_or(0).try_into().ok()?;
    let task = take_field(fields, 5).map(u32::try_from).transpose().ok()?;
    let periods = take_field(fields, 8);
    Some(Sample { periods, ..Sample::new(time_ns, cpu, event, stack, task) })
}

fn take_stack(fields: &mut &[u8]) -> Option<Stack> {
    let frame = take_field(fields, 1).unwrap_or(0).try_into().ok()?;
    let caller = take_field(fields, 2).map(u32::try_from).transpose().ok()?;
    Some(Stack::new(frame, caller))
}

/// Takes the first field if it has this `tag` and is a number below 2^63.
fn take_field(fields: &mut &[u8], tag: u8) -> Option<u64> {
    let mut rest = fields.strip_prefix(&[tag << 3 | VARINT])?;
    let mut value = 0;
    for index in 0..9 {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & !MORE) << (7 * index);
        if byte & MORE == 0 {
            *fields = rest;
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_decode_as_they_do_with_prost_alone() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut original = Batch::default();
            for _ in 0..3 {
                let [cpu, event, stack, task] = [(); 4].map(|()| rng.u32(..) >> rng.u32(..32));
                let time = rng.u64(..) >> rng.u32(..64);
                let sample = Sample::new(time, cpu, event, stack, rng.bool().then_some(task));
                let [weight, periods] = [(); 2].map(|()| (rng.u8(..4) == 0).then_some(7));
                original.samples.push(Sample { weight, periods, ..sample });
                let stack = Stack::new(stack, rng.bool().then_some(task));
                original.stacks.push(Stack { is_cut: rng.u8(..4) == 0, ..stack });
            }
            let mut bytes = original.to_bytes();
            assert_eq!(batch(&bytes), Ok(original));
            for _ in 0..3 {
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..);
                for bytes in [&bytes[..], &bytes[..at]] {
                    assert_eq!(batch(bytes).ok(), Batch::decode(bytes).ok(), "{bytes:x?}");
                }
            }
        }
    }
}
