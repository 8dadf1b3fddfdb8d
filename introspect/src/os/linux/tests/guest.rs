//! A made-up Linux: its types in two eras, and memory that is laid out by them.

use std::cell::Cell;

use super::btf::Btf;
use crate::memory::{PhysAddr, VirtAddr, VirtualMemory};
use crate::os::linux::addresses::Addresses;
use crate::os::linux::types::Types;
use crate::os::linux::{Layout, Reader};

/// The kernel is linked here, and all its memory is at `BASE`.
pub const LINKED: u64 = 0xffff_ffff_8100_0000;
pub const BIAS: u64 = 0x20_0000;
pub const BASE: u64 = LINKED + BIAS;
pub const SIZE: usize = 0x4000;

pub const INIT_TASK: u64 = BASE;
pub const TASK: u64 = BASE + 0x200;
pub const MODULES: u64 = BASE + 0x600;
pub const PROGRAMS: u64 = BASE + 0x610;
pub const PER_CPU: u64 = BASE + 0x700;
pub const MODULE: [u64; 2] = [BASE + 0x800, BASE + 0xa00];
pub const PROGRAM: u64 = BASE + 0xc00;
pub const MM: u64 = BASE + 0xe00;
pub const VMA: [u64; 3] = [BASE + 0x1400, BASE + 0x1480, BASE + 0x1500];
pub const DENTRY: [u64; 5] =
    [BASE + 0x2000, BASE + 0x2200, BASE + 0x2400, BASE + 0x2600, BASE + 0x2800];
pub const KPROBE_TABLE: u64 = BASE + 0x3000;
/// `/tmp`, the root of what is mounted there, and `perf-7.map` in that.
pub const TMP: [u64; 3] = [BASE + 0x2a00, BASE + 0x2c00, BASE + 0x2e00];
/// Where the process has the page of its uprobes.
pub const UPROBES: u64 = 0x7000_0000;
const SECTIONS: u64 = BASE + 0x3700;
const NODE: [u64; 4] = [BASE + 0x1000, BASE + 0x1100, BASE + 0x1200, BASE + 0x1300];
pub const FILE: u64 = BASE + 0x1600;
const INODE: u64 = BASE + 0x1680;
pub const MOUNT: [u64; 2] = [BASE + 0x1700, BASE + 0x1780];

/// Where modules and BPF programs have their code.
pub const TEXT: u64 = 0xffff_ffff_c000_0000;
pub const INIT_TEXT: u64 = TEXT + 0x8000;
pub const BPF_TEXT: u64 = TEXT + 0x2_0000;
pub const STRINGS: u64 = TEXT + 0x1800;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Era {
    /// `current_task`, module layouts without `typetab`, and a red-black tree.
    Old,
    /// `pcpu_hot`, `mem[]`, a maple tree and a shared graph stack.
    New,
}

pub const ERAS: [Era; 2] = [Era::Old, Era::New];

impl Era {
    pub fn btf(self) -> Vec<u8> {
        let mut btf = Btf::new();
        let ids = [("mm", 16), ("pid", 32), ("tgid", 36), ("comm", 112)];
        let returns = [("rethooks", 256), ("ret_stack", 264), ("curr_ret_stack", 272)];
        let links = [("utask", 280), ("group_leader", 288), ("thread_pid", 296), ("fs", 304)];
        let lists = [("tasks", 320), ("signal", 336), ("thread_node", 344), ("thread", 416)];
        let counts = [("__state", 360), ("flags", 364), ("nvcsw", 368), ("nivcsw", 376)];
        let cpu = [("on_rq", 384), ("on_cpu", 388), ("wake_cpu", 392), ("se", 400)];
        btf.nested(
            "task_struct",
            512,
            &[&ids[..], &returns, &links, &lists, &counts, &cpu].concat(),
        );
        btf.structure("signal_struct", 16, &[("thread_head", 0)]);
        btf.structure("thread_struct", 8, &[("sp", 0)]);
        btf.structure("pid", 8, &[("level", 0), ("numbers", 8)]);
        btf.structure("upid", 16, &[("nr", 0)]);
        btf.structure("fs_struct", 16, &[("root", 0)]);
        btf.structure("address_space", 16, &[("i_pages", 0)]);
        btf.structure("xarray", 16, &[("xa_head", 8)]);
        btf.structure("xa_node", 520, &[("shift", 0), ("slots", 8)]);
        btf.structure("page", 0x200, &[("mapping", 0), ("index", 8)]);
        btf.structure("mem_section", 16, &[("section_mem_map", 0)]);
        btf.structure("uprobes_state", 8, &[("xol_area", 0)]);
        btf.structure("xol_area", 8, &[("vaddr", 0)]);
        let state = [("vaddr", 0), ("xol_vaddr", 8), ("return_instances", 16)];
        btf.structure("uprobe_task", 24, &state);
        btf.structure("return_instance", 24, &[("stack", 0), ("orig_ret_vaddr", 8), ("next", 16)]);
        btf.structure("rethook_node", 32, &[("llist", 8), ("ret_addr", 16), ("frame", 24)]);
        btf.structure("ftrace_ret_stack", 24, &[("ret", 0), ("retp", 16)]);
        btf.structure("kprobe", 32, &[("hlist", 0), ("addr", 8), ("ainsn", 16)]);
        btf.structure("arch_specific_insn", 16, &[("insn", 0), ("size", 8)]);
        btf.structure("optimized_kprobe", 48, &[("optinsn", 32)]);
        btf.structure("arch_optimized_insn", 16, &[("insn", 0), ("size", 8)]);
        btf.structure("bpf_ksym", 160, &[("start", 0), ("end", 8), ("name", 16), ("lnode", 144)]);
        let states = ["LIVE", "COMING", "GOING", "MODULE_STATE_UNFORMED"];
        btf.enumeration("module_state", &states);
        let orc = [("num_orcs", 0), ("orc_unwind_ip", 8), ("orc_unwind", 16)];
        btf.structure("mod_arch_specific", 24, &orc);
        btf.structure("file", 32, &[("f_path", 8), ("f_inode", 24)]);
        btf.function("file");
        btf.structure("file", 8, &[("of_some_driver", 0)]);
        btf.structure("path", 16, &[("mnt", 0), ("dentry", 8)]);
        btf.structure("inode", 24, &[("i_ino", 0), ("i_size", 8), ("i_mapping", 16)]);
        let [children, sibling] =
            if self == Self::Old { ["d_subdirs", "d_child"] } else { ["d_children", "d_sib"] };
        let tree = [("d_hash", 440), ("d_inode", 456), (children, 464), (sibling, 480)];
        let names = [("d_parent", 0), ("d_name", 8), ("d_sb", 504)];
        btf.structure("dentry", 512, &[&names[..], &tree].concat());
        btf.structure("qstr", 16, &[("len", 4), ("name", 8)]);
        btf.structure("vfsmount", 16, &[("mnt_root", 0), ("mnt_sb", 8)]);
        let place = [("mnt_parent", 0), ("mnt_mountpoint", 8), ("mnt", 16)];
        btf.structure(
            "mount",
            64,
            &[&place[..], &[("mnt_mounts", 32), ("mnt_child", 48)]].concat(),
        );

        let mut module =
            vec![("state", 0), ("list", 8), ("name", 24), ("arch", 88), ("kallsyms", 112)];
        module.push(("notes_attrs", 120));
        btf.structure("module_notes_attrs", 16, &[("attrs", 16)]);
        btf.structure("bin_attribute", 16, &[("private", 8)]);
        let mut kallsyms = vec![("symtab", 0), ("num_symtab", 8), ("strtab", 16)];
        let mut vma =
            vec![("vm_start", 0), ("vm_end", 8), ("vm_mm", 16), ("vm_pgoff", 24), ("vm_file", 32)];
        if self == Self::Old {
            module.extend([("core_layout", 128), ("init_layout", 160)]);
            btf.structure("module_layout", 16, &[("base", 0), ("text_size", 8), ("size", 12)]);
            btf.structure("fgraph_ops", 16, &[("entryfunc", 0)]);
            vma.push(("vm_rb", 40));
            btf.nested("mm_struct", 64, &[("mm_rb", 24), ("pgd", 56), ("uprobes_state", 40)]);
            btf.structure("rb_node", 24, &[("rb_right", 8), ("rb_left", 16)]);
        } else {
            btf.structure("sched_entity", 8, &[("sched_delayed", 0)]);
            btf.nested("pcpu_hot", 64, &[("current_task", 8)]);
            btf.structure("fgraph_ops", 16, &[("entryfunc", 0), ("idx", 8)]);
            btf.structure("backing_file", 48, &[("file", 0), ("user_path", 32)]);
            module.push(("mem", 128));
            kallsyms.push(("typetab", 24));
            btf.structure("module_memory", 16, &[("base", 0), ("size", 8)]);
            btf.enumeration("mod_mem_type", &["MOD_TEXT", "MOD_DATA", "MOD_INIT_TEXT"]);
            btf.nested("mm_struct", 64, &[("mm_mt", 16), ("pgd", 56), ("uprobes_state", 40)]);
            btf.structure("maple_tree", 16, &[("ma_root", 8)]);
            btf.structure("maple_range_64", 256, &[("pivot", 8), ("slot", 128)]);
            btf.structure("maple_arange_64", 248, &[("pivot", 8), ("slot", 80)]);
            let kinds = ["maple_dense", "maple_leaf_64", "maple_range_64", "maple_arange_64"];
            btf.enumeration("maple_type", &kinds);
        }
        btf.structure("module", 256, &module);
        btf.structure("mod_kallsyms", 32, &kallsyms);
        btf.structure("vm_area_struct", 64, &vma);
        btf.finish()
    }

    /// The pointer to the current task is 24 bytes into the per-CPU area.
    pub fn addresses(self) -> Addresses {
        let linked = |address: u64| Some(VirtAddr(address - BIAS));
        Addresses {
            init_task: linked(INIT_TASK),
            init_mm: linked(MM),
            current_task: (self == Self::Old).then_some(VirtAddr(24)),
            pcpu_hot: (self == Self::New).then_some(VirtAddr(16)),
            modules: linked(MODULES),
            bpf_kallsyms: linked(PROGRAMS),
            is_smp: true,
            has_canary: true,
            kprobe_table: linked(KPROBE_TABLE),
            optprobe_template_length: Some(100),
            has_graph_tracer: true,
            mem_section: linked(SECTIONS),
            has_uprobes: true,
        }
    }

    pub fn layout(self, addresses: &Addresses) -> Layout {
        Layout::from_types(VirtAddr(LINKED), addresses, &Types::from_btf(&self.btf()).unwrap())
    }

    pub fn reader(self) -> Reader {
        Reader::new(&self.layout(&self.addresses()))
    }
}

pub struct Guest {
    pub bytes: Vec<u8>,
    pub reads: Cell<usize>,
}

impl VirtualMemory for Guest {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.reads.set(self.reads.get() + 1);
        let offset = at.0.checked_sub(BASE)?;
        into.copy_from_slice(crate::bytes::slice_at(&self.bytes, offset, into.len() as u64)?);
        Some(())
    }

    fn read_physical(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.read(VirtAddr(BASE) + at.0, into)
    }
}

impl Guest {
    pub fn empty() -> Self {
        Self { bytes: vec![0; SIZE], reads: Cell::new(0) }
    }

    pub fn new(era: Era) -> Self {
        let mut guest = Self::empty();
        guest.words(PER_CPU + 24, &[TASK]);
        guest.words(TASK + 16, &[MM, 0, 70 << 32 | 71]);
        guest.write(TASK + 112, b"dd\0stale");
        guest.add_threads();
        guest.add_code();
        guest.add_vmas(era);
        guest.add_file();
        guest.add_perf_map(era);
        guest.add_uprobes();
        guest
    }

    pub fn write(&mut self, at: u64, bytes: &[u8]) {
        self.bytes[usize::try_from(at - BASE).unwrap()..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn words(&mut self, at: u64, words: &[u64]) {
        self.write(at, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    }

    /// Makes a ring of list nodes.
    pub fn link(&mut self, nodes: &[u64]) {
        for (&node, &next) in nodes.iter().zip(nodes.iter().cycle().skip(1)) {
            self.words(node, &[next]);
            self.words(next + 8, &[node]);
        }
    }

    pub fn dentry(&mut self, dentry: u64, parent: u64, name: &[u8]) {
        self.words(dentry, &[parent, (name.len() as u64) << 32, dentry + 24]);
        self.write(dentry + 24, name);
    }

    /// The modules "loop" and "virtio_blk", which is still in its init, and a BPF program.
    /// One process, with [`TASK`] as its one thread.
    fn add_threads(&mut self) {
        let signal = BASE + 0x680;
        self.words(INIT_TASK + 320, &[TASK + 320; 2]);
        self.words(TASK + 320, &[INIT_TASK + 320, INIT_TASK + 320, signal, signal, signal]);
        self.words(signal, &[TASK + 344; 2]);
    }

    fn add_code(&mut self) {
        let [other, module] = MODULE;
        self.link(&[MODULES, other + 8, module + 8]);
        self.write(other + 24, b"loop");
        self.words(other + 128, &[TEXT + 0x1_0000, 0x1000]);
        self.words(module, &[1]);
        self.write(module + 24, b"virtio_blk");
        self.words(module + 88, &[5, TEXT + 0x1100, TEXT + 0x1200, module + 256]);
        self.words(module + 128, &[TEXT, 0x2000 << 32 | 0x1000, 0, 0, INIT_TEXT, 0x100]);
        self.words(module + 256, &[TEXT + 0x1400, 10, STRINGS, STRINGS + 0x80]);
        // Its second note is the build id.
        self.words(module + 120, &[module + 288]);
        self.words(module + 304, &[0, module + 336, 0, module + 376]);
        for (note, kind) in [(module + 336, 5), (module + 376, 3)] {
            self.write(note, &[4, 0, 0, 0, 20, 0, 0, 0, kind, 0, 0, 0, b'G', b'N', b'U', 0]);
            self.write(note + 16, &[kind; 20]);
        }

        self.link(&[PROGRAMS, PROGRAM + 144]);
        self.words(PROGRAM, &[BPF_TEXT, BPF_TEXT + 0x40]);
        self.write(PROGRAM + 16, b"bpf_prog_0123_filter");
    }

    /// A file at 0x1000..0x3000, and anonymous memory at 0x3000..0x4000 and 0x9000..0xa000.
    fn add_vmas(&mut self, era: Era) {
        self.words(VMA[0], &[0x1000, 0x3000, MM, 2, FILE]);
        self.words(VMA[1], &[0x3000, 0x4000, MM, 3, 0]);
        self.words(VMA[2], &[0x9000, 0xa000, MM, 9, 0]);
        if era == Era::Old {
            self.words(MM + 24, &[VMA[1] + 40]);
            self.words(VMA[1] + 48, &[VMA[2] + 40, VMA[0] + 40]);
            return;
        }
        let tagged = |node: u64, kind: u64| node | kind << 3 | 4;
        let [root, branch, low, high] = NODE;
        self.words(MM + 24, &[tagged(root, 3) | 2]);
        self.words(root + 8, &[0x3fff, u64::MAX]);
        self.words(root + 80, &[tagged(low, 1), tagged(branch, 2)]);
        self.words(low + 8, &[0xfff, 0x2fff, 0x3fff]);
        self.words(low + 128, &[0, VMA[0], VMA[1]]);
        self.words(branch + 8, &[0x9fff, u64::MAX]);
        self.words(branch + 128, &[tagged(high, 1)]);
        // A full leaf, whose last slot has no pivot.
        self.words(high + 8, &Vec::from_iter(0x8ff1..=0x8fff));
        self.words(high + 128 + 15 * 8, &[VMA[2]]);
    }

    /// The process is number 7 in its namespace. Its map is one folio, of RAM's pages 1 and 2.
    fn add_perf_map(&mut self, era: Era) {
        let [mount, fs, pid, inode, mapping] =
            [0, 0x80, 0xc0, 0x100, 0x140].map(|it| BASE + 0x1800 + it);
        let ([root, usr, ..], [tmp, tmp_root, map]) = (DENTRY, TMP);
        self.words(TASK + 288, &[TASK, pid, fs]);
        self.words(pid, &[1, 70, 0, 7]);
        self.words(fs, &[MOUNT[0] + 16, root]);
        self.dentry(tmp, root, b"tmp");
        self.dentry(map, tmp_root, b"perf-7.map");
        self.link(&[root + 464, usr + 480, tmp + 480]);
        self.link(&[tmp_root + 464, map + 480]);
        for last in [tmp, map] {
            self.words(last + 448, &[BASE, inode]);
            if era == Era::New {
                self.words(last + 480, &[0]);
            }
        }
        self.words(mount, &[MOUNT[0], tmp, tmp_root]);
        self.link(&[MOUNT[0] + 32, MOUNT[1] + 48, mount + 48]);

        let [pages, folio, node] = [BASE + 0x3000, BASE + 0x3200, BASE + 0x3400];
        self.words(inode, &[1, 0x2000, mapping]);
        self.words(mapping + 8, &[node | 2]);
        // The second slot says that its folio is in slot 0.
        self.words(node, &[0, folio, 2]);
        self.words(folio, &[mapping, 0]);
        self.words(SECTIONS, &[SECTIONS + 8, SECTIONS + 16, 0, 0, pages | 3]);
    }

    /// It is running the instruction of 0x1100 in a slot, within two functions with return probes.
    fn add_uprobes(&mut self) {
        let [state, inner, outer, page] = [0, 0x40, 0x80, 0xc0].map(|it| BASE + 0x3800 + it);
        self.words(TASK + 280, &[state]);
        self.words(MM + 40, &[page]);
        self.words(page, &[UPROBES]);
        self.words(state, &[0x1100, UPROBES + 0x80, inner]);
        self.words(inner, &[0x9100, 0x1200, outer]);
        self.words(outer, &[0x9200, 0x1300, 0]);
    }

    /// /usr/lib/libc.so.6, where /usr is a mount.
    fn add_file(&mut self) {
        let [root, usr, usr_root, lib, libc] = DENTRY;
        self.dentry(root, root, b"/");
        self.dentry(usr, root, b"usr");
        self.dentry(usr_root, usr_root, b"/");
        self.dentry(lib, usr_root, b"lib");
        self.dentry(libc, lib, b"libc.so.6");
        self.words(MOUNT[0], &[MOUNT[0], root, root]);
        self.words(MOUNT[1], &[MOUNT[0], usr, usr_root]);
        self.words(FILE + 8, &[MOUNT[1] + 16, libc, INODE]);
        self.words(INODE, &[42, 12_345]);
    }
}
