//! The code that a kernel has loaded: its modules and its BPF programs.
//!
//! Linux keeps each kind in a tree by address, which its own NMI handlers search with no lock.

use std::ops::Range;

use super::Facts;
use super::orc::OrcTable;
use crate::guest::Space;

const TALLEST_TREE: usize = 48;
const LONGEST_NAME: usize = 128;
const LARGEST_CODE: u64 = 1 << 30;
/// The most bytes of a module's symbols, and of their names.
const LARGEST_TABLE: u64 = 8 << 20;
const ELF_SYMBOL_SIZE: u64 = 24;

/// A module's code, or a BPF program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Loaded {
    pub name: String,
    pub range: Range<u64>,
    /// The address of its `struct module`, unless it is a BPF program.
    pub module: Option<u64>,
    /// It is the part of a module that starts it, and is then freed.
    pub is_init: bool,
}

/// One of the two copies in a `latch_tree_root`.
#[derive(Debug)]
struct Tree {
    root: u64,
    left: u64,
    right: u64,
    /// The offset of a node in the structure that it stands for.
    node: u64,
}

impl Tree {
    fn new(facts: &dyn Facts, symbol: &str, node: &str) -> Option<Self> {
        Some(Self {
            root: facts.symbol(symbol)?.wrapping_add(facts.offset("latch_tree_root.tree")?),
            left: facts.offset("rb_node.rb_left")?,
            right: facts.offset("rb_node.rb_right")?,
            node: facts.offset(node)?,
        })
    }

    /// The structure whose range holds `address`, and that range.
    fn find(
        &self,
        kernel: &Space,
        address: u64,
        range_of: impl Fn(u64) -> Option<Range<u64>>,
    ) -> Option<(u64, Range<u64>)> {
        let mut node = kernel.pointer(self.root, 0)?;
        for _ in 0..TALLEST_TREE {
            let structure = node.wrapping_sub(self.node);
            let range = range_of(structure)?;
            if range.contains(&address) {
                return (range.end - range.start <= LARGEST_CODE).then_some((structure, range));
            }
            node =
                kernel.pointer(node, if address < range.start { self.left } else { self.right })?;
        }
        None
    }
}

#[derive(Debug)]
pub struct Modules {
    tree: Tree,
    base: u64,
    size: u64,
    owner: u64,
    /// Where a module describes the code that it keeps.
    lasting_part: u64,
    name: u64,
    kallsyms: u64,
    symbols: u64,
    symbol_count: u64,
    strings: u64,
    /// The count, the addresses and the entries.
    orc: Option<[u64; 3]>,
}

impl Modules {
    pub fn new(facts: &dyn Facts) -> Option<Self> {
        // Linux 6.4 renamed it.
        let parts = [("module_memory", "module.mem"), ("module_layout", "module.core_layout")];
        let (part, lasting_part) = parts.into_iter().find(|it| facts.size(it.0).is_some())?;
        let orc = ["num_orcs", "orc_unwind_ip", "orc_unwind"];
        let [count, addresses, entries] = orc.map(|it| facts.offset(&format!("module.arch.{it}")));
        Some(Self {
            tree: Tree::new(facts, "mod_tree", &format!("{part}.mtn.node"))?,
            base: facts.offset(&format!("{part}.base"))?,
            size: facts.offset(&format!("{part}.size"))?,
            owner: facts.offset(&format!("{part}.mtn.mod"))?,
            lasting_part: facts.offset(lasting_part)?,
            name: facts.offset("module.name")?,
            kallsyms: facts.offset("module.kallsyms")?,
            symbols: facts.offset("mod_kallsyms.symtab")?,
            symbol_count: facts.offset("mod_kallsyms.num_symtab")?,
            strings: facts.offset("mod_kallsyms.strtab")?,
            orc: count.zip(addresses).zip(entries).map(|((a, b), c)| [a, b, c]),
        })
    }

    /// The `struct module` of the code at `address`, and the extent of that code.
    fn holding(&self, kernel: &Space, address: u64) -> Option<(u64, Range<u64>)> {
        let (part, range) = self.tree.find(kernel, address, |part| {
            let base = kernel.word(part, self.base)?;
            Some(base..base.checked_add(kernel.integer(part, self.size)?.into())?)
        })?;
        Some((kernel.pointer(part, self.owner)?, range))
    }

    pub fn at(&self, kernel: &Space, address: u64) -> Option<Loaded> {
        let (module, range) = self.holding(kernel, address)?;
        let name = kernel.text(module.wrapping_add(self.name), LONGEST_NAME)?;
        let is_init =
            kernel.word(module.wrapping_add(self.lasting_part), self.base)? != range.start;
        Some(Loaded { name, range, module: Some(module), is_init })
    }

    pub fn orc_table(&self, kernel: &Space, address: u64) -> Option<OrcTable> {
        let ([count, addresses, entries], (module, _)) =
            (self.orc?, self.holding(kernel, address)?);
        Some(OrcTable {
            count: kernel.integer(module, count)?.into(),
            addresses: kernel.pointer(module, addresses)?,
            entries: kernel.pointer(module, entries)?,
        })
    }

    /// Copies of a module's ELF symbols and of their names, if it is still there.
    pub fn symbols(&self, kernel: &Space, loaded: &Loaded) -> Option<(Vec<u8>, Vec<u8>)> {
        (self.at(kernel, loaded.range.start)? == *loaded).then_some(())?;
        let tables = kernel.pointer(loaded.module?, self.kallsyms)?;
        let copy = |pointer, size: u64| {
            let mut bytes = vec![0; size.min(LARGEST_TABLE) as usize];
            let start = kernel.pointer(tables, pointer)?;
            // The names' true length is not recorded, so the copy may run off their end.
            kernel.read(start, &mut bytes);
            Some(bytes)
        };
        let count = u64::from(kernel.integer(tables, self.symbol_count)?);
        let symbols = copy(self.symbols, count * ELF_SYMBOL_SIZE)?;
        let names = symbols.as_chunks().0.iter().step_by(ELF_SYMBOL_SIZE as usize / 4);
        let last_name = u64::from(names.map(|&name| u32::from_le_bytes(name)).max()?);
        Some((symbols, copy(self.strings, last_name + 4 * LONGEST_NAME as u64)?))
    }
}

#[derive(Debug)]
pub struct BpfPrograms {
    tree: Tree,
    start: u64,
    end: u64,
    name: u64,
}

impl BpfPrograms {
    pub fn new(facts: &dyn Facts) -> Option<Self> {
        Some(Self {
            tree: Tree::new(facts, "bpf_tree", "bpf_ksym.tnode")?,
            start: facts.offset("bpf_ksym.start")?,
            end: facts.offset("bpf_ksym.end")?,
            name: facts.offset("bpf_ksym.name")?,
        })
    }

    pub fn at(&self, kernel: &Space, address: u64) -> Option<Loaded> {
        let range_of =
            |symbol| Some(kernel.word(symbol, self.start)?..kernel.word(symbol, self.end)?);
        let (symbol, range) = self.tree.find(kernel, address, range_of)?;
        let name = kernel.text(symbol.wrapping_add(self.name), LONGEST_NAME)?;
        Some(Loaded { name, range, module: None, is_init: false })
    }
}
