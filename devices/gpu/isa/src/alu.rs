//! What each arithmetic and atomic operation computes, for the device and for constant folding.

use crate::{Class, Lanes, WAVE_LANES};

/// A type that an operation can see a register as.
trait Word {
    fn from_word(word: u32) -> Self;
    fn into_word(self) -> u32;
}

macro_rules! words {
    ($($kind:ty: $from:expr, $into:expr;)*) => {$(
        impl Word for $kind {
            #[inline]
            fn from_word(word: u32) -> Self {
                $from(word)
            }

            #[inline]
            fn into_word(self) -> u32 {
                $into(self)
            }
        }
    )*};
}

words! {
    u32: u32::from, u32::from;
    i32: u32::cast_signed, i32::cast_unsigned;
    f32: f32::from_bits, f32::to_bits;
    bool: |word| word != 0, u32::from;
}

macro_rules! operations {
    ($($code:literal $name:ident $mnemonic:literal $class:ident
       |$($source:ident: $kind:ty),*| $result:expr;)*) => {
        /// An operation from one, two or three sources to a register. None of them traps.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Alu {
            $(#[doc = concat!("`", stringify!($result), "`")] $name = $code,)*
        }

        impl Alu {
            /// Every operation.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Its name in a listing.
            pub fn mnemonic(self) -> &'static str {
                match self { $(Self::$name => $mnemonic,)* }
            }

            /// How many sources it reads.
            pub fn arity(self) -> usize {
                match self { $(Self::$name => [$(stringify!($source)),*].len(),)* }
            }

            /// Whether it counts as integer or as floating-point work.
            #[inline]
            pub fn class(self) -> Class {
                match self { $(Self::$name => Class::$class,)* }
            }

            /// The result for one lane.
            #[inline(always)]
            pub fn evaluate(self, sources: [u32; 3]) -> u32 {
                match self {$(Self::$name => {
                    let [$($source,)* ..] = sources;
                    $(let $source = <$kind>::from_word($source);)*
                    $result.into_word()
                })*}
            }

            /// The results for a whole wave. Each operation has its own loop, which vectorises.
            pub fn evaluate_wave(self, [a, b, c]: [&Lanes; 3], results: &mut Lanes) {
                match self {$(Self::$name => for lane in 0..WAVE_LANES {
                    results[lane] = Self::$name.evaluate([a[lane], b[lane], c[lane]]);
                })*}
            }
        }
    };
}

operations! {
    0x20 Move "mov" Integer |a: u32| a;
    0x21 Select "select" Integer |a: bool, b: u32, c: u32| if a { b } else { c };
    0x22 Add "add" Integer |a: u32, b: u32| a.wrapping_add(b);
    0x23 Subtract "sub" Integer |a: u32, b: u32| a.wrapping_sub(b);
    0x24 Multiply "mul" Integer |a: u32, b: u32| a.wrapping_mul(b);
    0x25 Index "index" Integer |a: u32, b: u32, c: u32| a.saturating_mul(b).saturating_add(c);
    0x26 DivideUnsigned "udiv" Integer |a: u32, b: u32| a.checked_div(b).unwrap_or(a);
    0x27 DivideSigned "sdiv" Integer |a: i32, b: i32| a.checked_div(b).unwrap_or(a);
    0x28 RemainderUnsigned "urem" Integer |a: u32, b: u32| a.checked_rem(b).unwrap_or(0);
    0x29 RemainderSigned "srem" Integer |a: i32, b: i32| a.checked_rem(b).unwrap_or(0);
    0x2a MinUnsigned "umin" Integer |a: u32, b: u32| a.min(b);
    0x2b MinSigned "smin" Integer |a: i32, b: i32| a.min(b);
    0x2c MaxUnsigned "umax" Integer |a: u32, b: u32| a.max(b);
    0x2d MaxSigned "smax" Integer |a: i32, b: i32| a.max(b);

    0x30 And "and" Integer |a: u32, b: u32| a & b;
    0x31 Or "or" Integer |a: u32, b: u32| a | b;
    0x32 Xor "xor" Integer |a: u32, b: u32| a ^ b;
    0x33 ShiftLeft "shl" Integer |a: u32, b: u32| a.wrapping_shl(b);
    0x34 ShiftRightUnsigned "ushr" Integer |a: u32, b: u32| a.wrapping_shr(b);
    0x35 ShiftRightSigned "sshr" Integer |a: i32, b: u32| a.wrapping_shr(b);
    0x36 CountOnes "popcnt" Integer |a: u32| a.count_ones();
    0x37 LeadingZeros "clz" Integer |a: u32| a.leading_zeros();
    0x38 TrailingZeros "ctz" Integer |a: u32| a.trailing_zeros();
    0x39 ReverseBits "brev" Integer |a: u32| a.reverse_bits();

    0x40 Equal "eq" Integer |a: u32, b: u32| a == b;
    0x41 NotEqual "ne" Integer |a: u32, b: u32| a != b;
    0x42 LessUnsigned "ult" Integer |a: u32, b: u32| a < b;
    0x43 LessSigned "slt" Integer |a: i32, b: i32| a < b;
    0x44 LessEqualUnsigned "ule" Integer |a: u32, b: u32| a <= b;
    0x45 LessEqualSigned "sle" Integer |a: i32, b: i32| a <= b;
    0x48 EqualFloat "feq" Float |a: f32, b: f32| a == b;
    0x49 NotEqualFloat "fne" Float |a: f32, b: f32| a != b;
    0x4a LessFloat "flt" Float |a: f32, b: f32| a < b;
    0x4b LessEqualFloat "fle" Float |a: f32, b: f32| a <= b;

    0x50 AddFloat "fadd" Float |a: f32, b: f32| a + b;
    0x51 SubtractFloat "fsub" Float |a: f32, b: f32| a - b;
    0x52 MultiplyFloat "fmul" Float |a: f32, b: f32| a * b;
    0x53 DivideFloat "fdiv" Float |a: f32, b: f32| a / b;
    0x54 RemainderFloat "frem" Float |a: f32, b: f32| a % b;
    0x55 MultiplyAdd "fma" Float |a: f32, b: f32, c: f32| a.mul_add(b, c);
    0x56 MinFloat "fmin" Float |a: f32, b: f32| a.min(b);
    0x57 MaxFloat "fmax" Float |a: f32, b: f32| a.max(b);
    0x58 Floor "floor" Float |a: f32| a.floor();
    0x59 Ceiling "ceil" Float |a: f32| a.ceil();
    0x5a Round "round" Float |a: f32| a.round_ties_even();
    0x5b Truncate "trunc" Float |a: f32| a.trunc();
    0x5c UnsignedToFloat "utof" Float |a: u32| a as f32;
    0x5d SignedToFloat "stof" Float |a: i32| a as f32;
    0x5e FloatToUnsigned "ftou" Float |a: f32| a as u32;
    0x5f FloatToSigned "ftos" Float |a: f32| a as i32;

    0x60 SquareRoot "sqrt" Float |a: f32| a.sqrt();
    0x61 Exp "exp" Float |a: f32| a.exp();
    0x62 Exp2 "exp2" Float |a: f32| a.exp2();
    0x63 Log "log" Float |a: f32| a.ln();
    0x64 Log2 "log2" Float |a: f32| a.log2();
    0x65 Power "pow" Float |a: f32, b: f32| a.powf(b);
    0x66 Sin "sin" Float |a: f32| a.sin();
    0x67 Cos "cos" Float |a: f32| a.cos();
    0x68 Tan "tan" Float |a: f32| a.tan();
    0x69 Asin "asin" Float |a: f32| a.asin();
    0x6a Acos "acos" Float |a: f32| a.acos();
    0x6b Atan2 "atan2" Float |a: f32, b: f32| a.atan2(b);
    0x6c Sinh "sinh" Float |a: f32| a.sinh();
    0x6d Cosh "cosh" Float |a: f32| a.cosh();
    0x6e Tanh "tanh" Float |a: f32| a.tanh();
    0x6f Asinh "asinh" Float |a: f32| a.asinh();
    0x70 Acosh "acosh" Float |a: f32| a.acosh();
    0x71 Atanh "atanh" Float |a: f32| a.atanh();
}

/// A read-modify-write of one word, which returns the old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[allow(missing_docs, reason = "each is the `Alu` operation of the same name")]
pub enum Atomic {
    Add = 0x10,
    Subtract,
    MinUnsigned,
    MinSigned,
    MaxUnsigned,
    MaxSigned,
    And,
    Or,
    Xor,
    /// Stores the value.
    Exchange,
    /// Stores the value if the word equals what the destination register holds.
    CompareExchange,
}

impl Atomic {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::Add,
        Self::Subtract,
        Self::MinUnsigned,
        Self::MinSigned,
        Self::MaxUnsigned,
        Self::MaxSigned,
        Self::And,
        Self::Or,
        Self::Xor,
        Self::Exchange,
        Self::CompareExchange,
    ];

    #[inline]
    fn arithmetic(self) -> Option<Alu> {
        Some(match self {
            Self::Add => Alu::Add,
            Self::Subtract => Alu::Subtract,
            Self::MinUnsigned => Alu::MinUnsigned,
            Self::MinSigned => Alu::MinSigned,
            Self::MaxUnsigned => Alu::MaxUnsigned,
            Self::MaxSigned => Alu::MaxSigned,
            Self::And => Alu::And,
            Self::Or => Alu::Or,
            Self::Xor => Alu::Xor,
            Self::Exchange | Self::CompareExchange => return None,
        })
    }

    /// Its name in a listing, after `atomic.`.
    pub fn mnemonic(self) -> &'static str {
        match self.arithmetic() {
            Some(operation) => operation.mnemonic(),
            None if self == Self::Exchange => "xchg",
            None => "cmpxchg",
        }
    }

    /// The word that replaces `old`.
    pub fn evaluate(self, old: u32, value: u32, expected: u32) -> u32 {
        match self.arithmetic() {
            Some(operation) => operation.evaluate([old, value, 0]),
            None if self == Self::Exchange || old == expected => value,
            None => old,
        }
    }
}
