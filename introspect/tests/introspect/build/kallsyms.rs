//! Writes kallsyms arrays in each layout that scripts/kallsyms.c has had.

use tprof_introspect::os::linux::kallsyms::Entry;

use super::{RODATA, TEXT};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Absolute,
    BaseRelative,
    AbsolutePercpu,
    PlaceRelative,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// Until 6.3, with this many bytes of `seqs_of_names` for each symbol.
    AddressesFirst(usize),
    AddressesLast,
}

pub type Layout = (Order, Encoding);

pub fn layouts() -> Vec<Layout> {
    use {Encoding::*, Order::*};
    let orders = [AddressesFirst(0), AddressesFirst(4), AddressesFirst(3), AddressesLast];
    let encodings = |order| [Absolute, BaseRelative, AbsolutePercpu].map(|it| (order, it));
    orders.into_iter().flat_map(encodings).chain([(AddressesLast, PlaceRelative)]).collect()
}

/// `count` symbols 16 bytes apart. Some names are long enough to need a two-byte length.
pub fn entries(count: u64, (_, encoding): Layout) -> Vec<Entry> {
    let entry = |number: u64| match (number, encoding) {
        (..3, Encoding::Absolute | Encoding::AbsolutePercpu) => {
            Entry { address: 8 * number, kind: 'A', name: format!("percpu_{number}") }
        }
        _ => {
            let tail = "x".repeat(if number % 100 == 99 { 300 } else { 0 });
            let kind = if number.is_multiple_of(3) { 't' } else { 'T' };
            Entry { address: TEXT + 16 * number, kind, name: format!("function_{number}{tail}") }
        }
    };
    (0..count).map(entry).collect()
}

/// The arrays, to be placed at [`RODATA`], between decoys.
pub fn write(entries: &[Entry], (order, encoding): Layout) -> Vec<u8> {
    let alignment = if encoding == Encoding::PlaceRelative { 4 } else { 8 };
    let mut out =
        Arrays { bytes: b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0".into(), alignment };
    let sequences =
        |width| (0..entries.len()).flat_map(move |n| n.to_le_bytes().into_iter().take(width));

    if order != Order::AddressesLast {
        out.addresses(entries, encoding);
    }
    out.array(word(entries.len()));
    let names: Vec<_> = entries.iter().map(compress).collect();
    out.array(names.concat());
    let marker = |number| word(names[..number].iter().map(Vec::len).sum());
    out.array((0..names.len()).step_by(256).flat_map(marker));
    if let Order::AddressesFirst(width) = order {
        out.array(sequences(width));
    }
    let tokens: Vec<_> = (0..=255).map(|number| token(number) + "\0").collect();
    out.array(tokens.concat().into_bytes());
    let offset = |number| u16::try_from(tokens[..number].concat().len()).unwrap();
    out.array((0..256).flat_map(|number| offset(number).to_le_bytes()));
    if order == Order::AddressesLast {
        out.addresses(entries, encoding);
        out.array(sequences(3));
    }
    out.array(vec![0; 16 * entries.len()]);
    out.bytes
}

fn token(number: u8) -> String {
    match number {
        0 => "function_".into(),
        255 => "percpu".into(),
        b'!'..=b'~' => char::from(number).into(),
        _ => format!("un{number}"),
    }
}

fn compress(entry: &Entry) -> Vec<u8> {
    let text = format!("{}{}", entry.kind, entry.name);
    let text = text.replace(&token(0), "\0").replace(&token(255), "\u{ff}");
    let tokens: Vec<_> = text.chars().map(|c| u8::try_from(c).unwrap()).collect();
    let [low, high] = [tokens.len() & 0x7f, tokens.len() >> 7].map(|n| u8::try_from(n).unwrap());
    [if high == 0 { vec![low] } else { vec![low | 0x80, high] }, tokens].concat()
}

fn word(value: usize) -> [u8; 4] {
    u32::try_from(value).unwrap().to_le_bytes()
}

struct Arrays {
    bytes: Vec<u8>,
    alignment: usize,
}

impl Arrays {
    fn array(&mut self, bytes: impl IntoIterator<Item = u8>) {
        self.bytes.resize(self.bytes.len().next_multiple_of(self.alignment), 0);
        self.bytes.extend(bytes);
    }

    fn addresses(&mut self, entries: &[Entry], encoding: Encoding) {
        if encoding == Encoding::Absolute {
            return self.array(entries.iter().flat_map(|entry| entry.address.to_le_bytes()));
        }
        self.array([]);
        let base = entries.iter().find(|entry| entry.kind != 'A').unwrap().address;
        for entry in entries {
            let address = i128::from(entry.address);
            let offset = match encoding {
                Encoding::PlaceRelative => address - i128::from(RODATA + self.bytes.len() as u64),
                Encoding::AbsolutePercpu if entry.kind == 'A' => address,
                Encoding::AbsolutePercpu => i128::from(base) - address - 1,
                _ => address - i128::from(base),
            };
            self.bytes.extend(i32::try_from(offset).unwrap().to_le_bytes());
        }
        if encoding != Encoding::PlaceRelative {
            self.array(base.to_le_bytes());
        }
    }
}
