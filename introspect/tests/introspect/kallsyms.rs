use proptest::prelude::*;
use proptest::sample::{Index, select};
use tprof_introspect::image::Kernel;

use crate::build::kallsyms::{entries, layouts, write};
use crate::build::{TEXT, linux};

#[test]
fn every_layout_is_recovered_exactly() {
    for layout in layouts() {
        // Eight counts in a row give each array every padding, on both sides of a marker.
        for count in 509..517 {
            let entries = entries(count, layout);
            let kernel = Kernel::parse(&linux(&write(&entries, layout))).unwrap();
            assert!(kernel.kallsyms() == Some(&entries), "{layout:?} with {count} symbols");
            let symbol = kernel.symbols().lookup(TEXT + 16 * 300 + 15).unwrap();
            assert_eq!((symbol.name, symbol.size), ("function_300", 16));
        }
    }
}

#[test]
fn addresses_out_of_order_give_no_table() {
    for layout in layouts() {
        let mut entries = entries(300, layout);
        entries.swap(100, 200);
        let kernel = Kernel::parse(&linux(&write(&entries, layout))).unwrap();
        assert!(kernel.kallsyms().is_none(), "{layout:?}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn a_corrupt_table_is_refused_or_keeps_its_shape(
        layout in select(layouts()),
        damage in prop::collection::vec(any::<(Index, u8)>(), 1..8),
        cut in any::<Option<Index>>(),
    ) {
        let mut table = write(&entries(300, layout), layout);
        for (at, byte) in damage {
            *at.get_mut(&mut table) = byte;
        }
        table.truncate(cut.map_or(table.len(), |cut| cut.index(table.len())));
        if let Some(found) = Kernel::parse(&linux(&table)).unwrap().kallsyms() {
            prop_assert_eq!(found.len(), 300);
            prop_assert!(found.is_sorted_by_key(|entry| entry.address));
        }
    }
}
