//! The AVX-512 components, in each format.

use perfvisor_xsave::{
    self as xsave, AVX512, Avx512Layout, INITIAL_FPU, Mode, NoLbr, Request, Restore, RestoreOp,
    Save, SaveOp,
};

const XCR0: u64 = 0b111 | AVX512;

#[test]
fn each_component_lies_where_its_format_says_and_comes_back() {
    let mut registers = [1; 1600];
    registers[64..576].fill(0);
    registers[576..].fill(3);
    for (op, mask, layout, opmasks, high, in_use) in [
        (SaveOp::Xsave, !0, Avx512Layout::INTEL, Some(1088), 1664, 0xA0),
        (SaveOp::Xsave, !0, Avx512Layout::AMD, Some(832), 1408, 0xA0),
        (SaveOp::Xsavec, !0, Avx512Layout::INTEL, Some(832), 1408, 0xA0),
        (SaveOp::Xsaves, 0xC3, Avx512Layout::INTEL, None, 576 + 512, 0x80),
    ] {
        let request = Request { mask, xcr0: XCR0, xss: 0, mode: Mode::RexW };
        let save = Save::with_avx512(op, request, &INITIAL_FPU, &NoLbr, Some((layout, &registers)));
        let mut area = [0; xsave::MAX_AREA_SIZE];
        save.store(&INITIAL_FPU, &mut NoLbr, &mut area).unwrap();
        save.store_avx512(&registers, &mut area);
        assert_eq!(
            (save.extent(), area[512], &area[high..high + 1024]),
            (high + 1024, in_use, &[3; 1024][..])
        );
        assert!(opmasks.is_none_or(|at| area[at..at + 64] == [1; 64]));

        let (header, mut other) = (area[xsave::HEADER].try_into().unwrap(), [9; 1600]);
        let restore =
            Restore::with_avx512(RestoreOp::Xrstor, request, header, &NoLbr, Some(layout));
        restore.unwrap().load_avx512(&area, &mut other);
        assert_eq!((other[0], &other[64..]), (if mask == !0 { 1 } else { 9 }, &registers[64..]));
    }
}

#[test]
fn xcr0_has_all_three_or_none() {
    let valid =
        [0b111, XCR0, XCR0 & !0b100, 0b111 | 1 << 5].map(|it| xsave::is_valid_xcr0(it, XCR0));
    assert_eq!(valid, [true, true, false, false]);
}
