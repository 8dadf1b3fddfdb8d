//! A writer of BTF, after Documentation/bpf/btf.rst.

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FUNC: u32 = 12;
/// No Linux has it yet.
const FUTURE: u32 = 40;

pub struct Btf {
    words: Vec<u32>,
    strings: Vec<u8>,
    count: u32,
}

impl Btf {
    pub fn new() -> Self {
        Self { words: Vec::new(), strings: vec![0], count: 0 }
    }

    /// A struct whose members, given with their byte offsets, have no type.
    pub fn structure(&mut self, tag: &str, size: u32, members: &[(&str, u32)]) {
        let members: Vec<_> = members.iter().map(|&(name, offset)| (name, 0, offset)).collect();
        self.composite(STRUCT, tag, size, &members);
    }

    /// The same, with the members in an anonymous struct in an anonymous union, 8 bytes in.
    pub fn nested(&mut self, tag: &str, size: u32, members: &[(&str, u32)]) {
        let moved: Vec<_> = members.iter().map(|&(name, offset)| (name, offset - 8)).collect();
        self.structure("", size - 8, &moved);
        self.composite(UNION, "", size - 8, &[("", self.count, 0)]);
        self.composite(STRUCT, tag, size, &[("", self.count, 8)]);
    }

    /// A struct that has itself as each of its anonymous members.
    pub fn endless(&mut self, tag: &str) {
        self.composite(STRUCT, tag, 8, &[("", self.count + 1, 0); 100]);
    }

    /// An enum with the values 0, 1 and so on.
    pub fn enumeration(&mut self, tag: &str, names: &[&str]) {
        self.header(ENUM, tag, names.len(), 4);
        for (name, value) in names.iter().zip(0..) {
            let name = self.string(name);
            self.words.extend([name, value]);
        }
    }

    pub fn function(&mut self, name: &str) {
        self.header(FUNC, name, 0, 0);
    }

    /// A type of an unknown kind, with one word and then `count` elements of two.
    pub fn future(&mut self, count: usize) {
        self.header(FUTURE, "", count, 0);
        self.words.extend(vec![u32::MAX; 1 + 2 * count]);
    }

    pub fn finish(self) -> Vec<u8> {
        let (types, strings) = (narrow(self.words.len() * 4), narrow(self.strings.len()));
        let words = [0x0001_eb9f, 24, 0, types, types, strings].into_iter().chain(self.words);
        words.flat_map(u32::to_le_bytes).chain(self.strings).collect()
    }

    /// With the header of Linux 7.1, and a layout that describes [`Self::future`].
    pub fn finish_with_layout(self) -> Vec<u8> {
        let layout = (0..FUTURE).map(|_| 0).chain([u32::from_le_bytes([4, 8, 0, 0])]);
        let (types, strings) = (narrow(self.words.len() * 4), narrow(self.strings.len()));
        let kinds = 4 * (FUTURE + 1);
        let header = [0x0001_eb9f, 32, 0, types, types + kinds, strings, types, kinds];
        let words = header.into_iter().chain(self.words).chain(layout);
        words.flat_map(u32::to_le_bytes).chain(self.strings).collect()
    }

    fn composite(&mut self, kind: u32, tag: &str, size: u32, members: &[(&str, u32, u32)]) {
        self.header(kind, tag, members.len(), size);
        for &(name, id, offset) in members {
            let name = self.string(name);
            self.words.extend([name, id, offset * 8]);
        }
    }

    fn header(&mut self, kind: u32, name: &str, length: usize, size: u32) {
        let name = self.string(name);
        self.words.extend([name, kind << 24 | narrow(length), size]);
        self.count += 1;
    }

    fn string(&mut self, text: &str) -> u32 {
        if text.is_empty() {
            return 0;
        }
        let offset = narrow(self.strings.len());
        self.strings.extend(text.bytes().chain([0]));
        offset
    }
}

fn narrow(length: usize) -> u32 {
    length.try_into().unwrap()
}
