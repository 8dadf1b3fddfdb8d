//! What the built-in init does about disks: the drivers that it loads, and the root that it mounts.
//!
//! A guest may have no `modprobe` for the kernel to call. So a disk's file systems are recognised here, by
//! their magic numbers, and their drivers are loaded ahead of need.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::modules::Module;
use crate::sharing::Sharing;

const SECTOR: u64 = 512;

/// A file system's name for `mount`, and its magic number's offset and bytes.
const SIGNATURES: [(&str, u64, &[u8]); 10] = [
    ("ext4", 0x438, &[0x53, 0xef]),
    ("xfs", 0, b"XFSB"),
    ("btrfs", 0x1_0040, b"_BHRfS_M"),
    ("f2fs", 0x400, &[0x10, 0x20, 0xf5, 0xf2]),
    ("erofs", 0x400, &[0xe2, 0xe1, 0xf5, 0xe0]),
    ("squashfs", 0, b"hsqs"),
    ("iso9660", 0x8001, b"CD001"),
    ("exfat", 3, b"EXFAT   "),
    ("vfat", 0x36, b"FAT1"),
    ("vfat", 0x52, b"FAT32"),
];

/// Init's work on disks and shared files. The default is none.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Storage {
    /// What to load, in order.
    pub modules: Vec<Module>,
    /// The device files that must be there afterwards.
    pub disks: Vec<String>,
    /// The file system to switch to.
    pub root: Option<Root>,
    /// What to mount of the host's files.
    pub sharing: Sharing,
}

/// A root file system on a virtio disk.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Root {
    /// `root=`.
    pub device: String,
    /// `rootfstype=`: the types to try.
    pub types: Vec<String>,
    /// `rootflags=`.
    pub flags: Option<String>,
    /// `rw`. As in Linux, the default is `ro`.
    pub is_writable: bool,
    /// Whether what is written to its disk outlasts the run.
    pub keeps_writes: bool,
    /// `init=`.
    pub init: Option<String>,
}

impl Root {
    /// The root that a kernel command line names. Of a repeated option, the last counts.
    pub fn named_in(arguments: &str) -> Option<Self> {
        let mut root = Self::default();
        for word in arguments.split_whitespace().take_while(|&word| word != "--") {
            let word = word.replace('"', "");
            match word.split_once('=') {
                Some(("root", device)) => root.device = device.into(),
                Some(("rootfstype", list)) => {
                    root.types = list.split(',').map(Into::into).collect();
                }
                Some(("rootflags", flags)) => root.flags = Some(flags.into()),
                Some(("init", path)) => root.init = Some(path.into()),
                None if word == "ro" || word == "rw" => root.is_writable = word == "rw",
                _ => {}
            }
        }
        (!root.device.is_empty()).then_some(root)
    }
}

/// The types of file system on a disk, and in its primary MBR or GPT partitions.
pub fn file_systems(disk: &File) -> Vec<&'static str> {
    let mut found = Vec::new();
    for start in [0].into_iter().chain(partitions(disk).unwrap_or_default()) {
        for (name, offset, magic) in SIGNATURES {
            let bytes = read::<8>(disk, start.saturating_mul(SECTOR).saturating_add(offset));
            if bytes.is_some_and(|it| it.starts_with(magic)) && !found.contains(&name) {
                found.push(name);
            }
        }
    }
    found
}

/// The modules that mounting a file system of this type may ask for.
pub fn drivers(file_system: &str) -> Vec<&str> {
    match file_system {
        "ext2" | "ext3" => vec![file_system, "ext4"],
        "iso9660" => vec!["isofs"],
        "vfat" | "exfat" => vec![file_system, "nls_cp437", "nls_ascii", "nls_utf8"],
        _ => vec![file_system],
    }
}

/// First sectors (UEFI 2.10, 5.2 and 5.3). A wrong one only costs a look for magic numbers.
fn partitions(disk: &File) -> Option<Vec<u64>> {
    const GPT_ENTRIES: u64 = 128;
    let u32_at = |offset| read(disk, offset).map(|it| u64::from(u32::from_le_bytes(it)));
    let u64_at = |offset| read(disk, offset).map(u64::from_le_bytes);
    if read(disk, SECTOR)? != *b"EFI PART" {
        return (0..4).map(|index| u32_at(446 + 16 * index + 8)).collect();
    }
    let (table, entry_size) = (u64_at(SECTOR + 72)?.checked_mul(SECTOR)?, u32_at(SECTOR + 84)?);
    let first_sector = |index| u64_at(table.checked_add(index * entry_size + 32)?);
    Some((0..GPT_ENTRIES).filter_map(first_sector).collect())
}

fn read<const N: usize>(disk: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    disk.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_word_counts_and_inits_arguments_do_not() {
        let root = Root::named_in("root=/dev/sda ro root=/dev/vdb2 rw rootfstype=a,b -- ro");
        let root = root.unwrap();
        assert_eq!((root.device.as_str(), root.is_writable), ("/dev/vdb2", true));
        assert_eq!(root.types, ["a", "b"]);
        assert_eq!(Root::named_in("rw nfsroot=x"), None);
    }

    #[test]
    fn file_systems_are_found_behind_either_partition_table() {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(1 << 20).unwrap();
        let put = |offset, bytes: &[u8]| disk.write_all_at(bytes, offset).unwrap();
        put(100 * 512, b"XFSB");
        put(200 * 512, b"hsqs");
        put(470, &[100]);
        assert_eq!(file_systems(&disk), ["xfs"]);
        put(512, b"EFI PART");
        put(584, &[2]);
        put(596, &[128]);
        put(1024 + 128 + 32, &[200]);
        assert_eq!(file_systems(&disk), ["squashfs"]);
    }
}
