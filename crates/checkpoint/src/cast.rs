//! Converts elements between dtypes as NumPy's `astype` does. A float that is too large for an
//! integer type, where NumPy's result depends on the processor, saturates.

use byway_array::DType;
use byway_protocol::{Error, Result};

/// A conversion that is known to be possible.
#[derive(Clone, Copy)]
pub struct Cast {
    pub from: DType,
    pub to: DType,
}

#[derive(Clone, Copy)]
enum Kind {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
    Narrow(Narrow),
}

/// A float of 16 bits or fewer.
#[derive(Clone, Copy)]
struct Narrow {
    bits: u32,
    mantissa: u32,
    bias: i32,
    top: Top,
}

/// What a narrow float has beyond its finite values.
#[derive(Clone, Copy, PartialEq)]
enum Top {
    /// Infinities and NaNs, as in IEEE 754.
    Infinity,
    /// One NaN of each sign, with all bits set.
    Nan,
    /// One NaN, in the place of negative zero.
    NanForZero,
    Nothing,
}

#[derive(Clone, Copy)]
enum Number {
    Whole(i128),
    Complex(f64, f64),
}

impl Cast {
    pub fn new(from: DType, to: DType) -> Result<Self> {
        match (kind(from), kind(to)) {
            _ if from == to && from.size() > 0 => Ok(Self { from, to }),
            (Some(Kind::Complex), Some(Kind::Complex)) => Ok(Self { from, to }),
            (None | Some(Kind::Complex), _) | (_, None) => {
                Err(Error::invalid(format!("cannot cast {from} to {to}")))
            }
            _ => Ok(Self { from, to }),
        }
    }

    pub fn is_identity(self) -> bool {
        self.from == self.to
    }

    /// The converted elements, which are in `scratch` if they differ.
    pub fn apply<'a>(self, source: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let (Some(from), Some(to), false) = (kind(self.from), kind(self.to), self.is_identity())
        else {
            return source;
        };
        scratch.resize(source.len() / self.from.size() * self.to.size(), 0);
        match (self.from, self.to) {
            (DType::BF16, DType::F32) => each(source, scratch, |[low, high]| [0, 0, low, high]),
            (DType::F32, DType::BF16) => each(source, scratch, |bytes| {
                let bits = u32::from_le_bytes(bytes);
                let rounded = match f32::from_bits(bits).is_nan() {
                    true => bits & 0x8000_0000 | 0x7fc0_0000,
                    false => bits + 0x7fff + (bits >> 16 & 1),
                };
                ((rounded >> 16) as u16).to_le_bytes()
            }),
            _ => {
                let targets = scratch.chunks_exact_mut(self.to.size());
                for (source, target) in source.chunks_exact(self.from.size()).zip(targets) {
                    store(fetch(source, from, self.from.bits()), target, to, self.to.bits());
                }
            }
        }
        scratch
    }
}

fn each<const N: usize, const M: usize>(
    source: &[u8],
    target: &mut [u8],
    convert: impl Fn([u8; N]) -> [u8; M],
) {
    let pairs = source.as_chunks().0.iter().zip(target.as_chunks_mut().0);
    pairs.for_each(|(source, target)| *target = convert(*source));
}

fn kind(dtype: DType) -> Option<Kind> {
    use DType::*;
    let bits = dtype.bits() as u32;
    let narrow = |mantissa, bias, top| Kind::Narrow(Narrow { bits, mantissa, bias, top });
    Some(match dtype {
        Bool => Kind::Bool,
        S1 | S2 | S4 | S8 | S16 | S32 | S64 => Kind::Signed,
        U1 | U2 | U4 | U8 | U16 | U32 | U64 => Kind::Unsigned,
        F32 | F64 => Kind::Float,
        C64 | C128 => Kind::Complex,
        F16 => narrow(10, 15, Top::Infinity),
        BF16 => narrow(7, 127, Top::Infinity),
        F8E3M4 => narrow(4, 3, Top::Infinity),
        F8E4M3 => narrow(3, 7, Top::Infinity),
        F8E5M2 => narrow(2, 15, Top::Infinity),
        F8E4M3FN => narrow(3, 7, Top::Nan),
        F8E4M3FNUZ => narrow(3, 8, Top::NanForZero),
        F8E4M3B11FNUZ => narrow(3, 11, Top::NanForZero),
        F8E5M2FNUZ => narrow(2, 16, Top::NanForZero),
        F4E2M1FN => narrow(1, 1, Top::Nothing),
        F6E2M3FN => narrow(3, 1, Top::Nothing),
        F6E3M2FN => narrow(2, 3, Top::Nothing),
        F8E8M0FNU | Token | String => return None,
    })
}

fn word(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte))
}

fn fetch(bytes: &[u8], kind: Kind, bits: usize) -> Number {
    let float = |bytes: &[u8]| match bytes.len() {
        4 => f64::from(f32::from_bits(word(bytes) as u32)),
        _ => f64::from_bits(word(bytes)),
    };
    match kind {
        Kind::Bool => Number::Whole((bytes[0] != 0).into()),
        Kind::Signed => Number::Whole(i128::from(word(bytes)) << (128 - bits) >> (128 - bits)),
        Kind::Unsigned => Number::Whole(i128::from(word(bytes)) & ((1 << bits) - 1)),
        Kind::Float => Number::Complex(float(bytes), 0.0),
        Kind::Complex => Number::Complex(float(&bytes[..bits / 16]), float(&bytes[bits / 16..])),
        Kind::Narrow(narrow) => Number::Complex(narrow.decode(word(bytes) as u32), 0.0),
    }
}

fn store(number: Number, bytes: &mut [u8], kind: Kind, bits: usize) {
    let (double, single, imaginary) = match number {
        Number::Whole(whole) => (whole as f64, whole as f32, 0.0),
        Number::Complex(real, imaginary) => (real, real as f32, imaginary),
    };
    let whole = |least: i128, most: i128| match number {
        Number::Whole(whole) => whole as u128,
        Number::Complex(..) => (double as i128).clamp(least, most) as u128,
    };
    let word: u128 = match (kind, bits) {
        (Kind::Bool, _) => (double != 0.0).into(),
        (Kind::Signed, _) => whole(-1 << (bits - 1), (1 << (bits - 1)) - 1) & ((1 << bits) - 1),
        (Kind::Unsigned, _) => whole(0, (1 << bits) - 1) & ((1 << bits) - 1),
        (Kind::Float, 32) => single.to_bits().into(),
        (Kind::Float, _) => double.to_bits().into(),
        (Kind::Complex, 64) => {
            u128::from((imaginary as f32).to_bits()) << 32 | u128::from(single.to_bits())
        }
        (Kind::Complex, _) => u128::from(imaginary.to_bits()) << 64 | u128::from(double.to_bits()),
        (Kind::Narrow(narrow), _) => narrow.encode(double).into(),
    };
    bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Narrow {
    fn sign(self) -> u32 {
        1 << (self.bits - 1)
    }

    /// The code of the largest finite value.
    fn largest(self) -> u32 {
        match self.top {
            Top::Infinity => self.sign() - (1 << self.mantissa) - 1,
            Top::Nan => self.sign() - 2,
            Top::NanForZero | Top::Nothing => self.sign() - 1,
        }
    }

    fn decode(self, code: u32) -> f64 {
        let magnitude = code & (self.sign() - 1);
        let value = if self.top == Top::Infinity && magnitude == self.largest() + 1 {
            f64::INFINITY
        } else if magnitude > self.largest() || self.top == Top::NanForZero && code == self.sign() {
            f64::NAN
        } else {
            let exponent = (magnitude >> self.mantissa).max(1);
            let steps = magnitude - ((exponent - 1) << self.mantissa);
            f64::from(steps) * power_of_two(exponent as i32 - self.bias - self.mantissa as i32)
        };
        if code & self.sign() == 0 { value } else { -value }
    }

    fn encode(self, value: f64) -> u32 {
        let sign = if value.is_sign_negative() { self.sign() } else { 0 };
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - self.bias, 200);
        let steps = (value.abs() * power_of_two(self.mantissa as i32 - exponent)).round_ties_even();
        let floor = ((exponent + self.bias - 1) as u32) << self.mantissa;
        let magnitude = floor.saturating_add(steps as u32);
        let is_finite = !value.is_nan() && magnitude <= self.largest();
        match self.top {
            Top::NanForZero if is_finite && magnitude == 0 => 0,
            _ if is_finite => sign | magnitude,
            Top::Infinity if value.is_nan() => {
                sign | (self.largest() + 1) | 1 << (self.mantissa - 1)
            }
            Top::Infinity | Top::Nan => sign | (self.largest() + 1),
            Top::NanForZero => self.sign(),
            Top::Nothing if value.is_nan() => self.sign(),
            Top::Nothing => sign | self.largest(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_narrow_float_survives_a_trip_through_float32() {
        for &dtype in DType::ALL {
            let Some(Kind::Narrow(narrow)) = kind(dtype) else { continue };
            let numbers = (0..1u32 << narrow.bits).filter(|&code| !narrow.decode(code).is_nan());
            let bytes: Vec<u8> = numbers
                .flat_map(|code| code.to_le_bytes().into_iter().take(dtype.size()))
                .collect();
            let (mut wide, mut back) = (Vec::new(), Vec::new());
            let wide = Cast::new(dtype, DType::F32).unwrap().apply(&bytes, &mut wide);
            let back = Cast::new(DType::F32, dtype).unwrap().apply(wide, &mut back);
            assert!(back == bytes, "{dtype}");
        }
    }

    #[test]
    fn a_complex_number_is_not_cut_to_its_real_part() {
        assert!(Cast::new(DType::C64, DType::F32).is_err());
    }
}
