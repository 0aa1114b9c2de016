//! What a reduction computes for each element. `byway/collectives/_host.py` gives the same bits.

use std::convert::identity;
use std::ops::{Add, Div, Mul};

use byway_array::DType;
use byway_protocol::{Error, Result};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The elements that are accumulated at a time, few enough to stay in the first-level cache.
const BLOCK: usize = 1024;

/// How the terms of an element, one from each group, become its result.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Arithmetic {
    /// The only term as it is, of any dtype.
    Copy,
    /// The sum, in the terms' dtype. Integers wrap around.
    Sum,
    /// The sum of each term times its weight, over a divisor. Integers become floats.
    Weighted {
        /// One for each term.
        weights: Vec<f64>,
        /// What the sum is divided by.
        divisor: f64,
    },
}

impl Arithmetic {
    /// The dtype of the result. Integers are promoted as by JAX's true division.
    pub fn result_dtype(&self, dtype: DType) -> Result<DType> {
        use DType::*;
        match (self, dtype) {
            (Self::Copy, _) if dtype.size() > 0 => Ok(dtype),
            (_, F16 | BF16 | F32 | F64 | C64 | C128) => Ok(dtype),
            (Self::Sum, S8 | S16 | S32 | S64 | U8 | U16 | U32 | U64) => Ok(dtype),
            (_, S8 | S16 | S32 | U8 | U16 | U32) => Ok(F32),
            (_, S64 | U64) => Ok(F64),
            _ => Err(Error::invalid(format!("cannot reduce arrays of {dtype}"))),
        }
    }

    /// Fills `out` from terms that are dense arrays of `dtype`, adding them in their order.
    pub fn apply(&self, dtype: DType, terms: &[&[u8]], out: &mut [u8]) -> Result<()> {
        let elements = out.len() / self.result_dtype(dtype)?.size();
        if !self.takes(terms.len()) || terms.iter().any(|t| t.len() != elements * dtype.size()) {
            return Err(Error::invalid("the terms of a reduction do not fit its result"));
        }
        let scale = match self {
            Self::Copy => {
                let fits = terms[0].len() == out.len();
                return fits.then(|| out.copy_from_slice(terms[0])).ok_or_else(|| {
                    Error::invalid(format!("{} bytes are no array of {dtype}", out.len()))
                });
            }
            Self::Sum => None,
            Self::Weighted { weights, divisor } => Some((&weights[..], *divisor)),
        };
        macro_rules! float {
            ($type:ty, $load:expr, $store:expr) => {{
                let load = |bytes| $load(<$type>::from_le_bytes(bytes));
                float_sum(terms, out, scale, load, |sum| $store(sum).to_le_bytes())
            }};
        }
        macro_rules! integer {
            ($type:ty => $float:ty) => {
                match scale {
                    Some(_) => float!($type, |x| x as f64, |sum: f64| sum as $float),
                    None => {
                        let term = |_| <$type>::from_le_bytes;
                        fold(terms, out, term, <$type>::wrapping_add, <$type>::to_le_bytes)
                    }
                }
            };
        }
        match dtype {
            DType::F16 => float!(f16, f16::to_f32, f16::from_f32),
            DType::BF16 => float!(bf16, bf16::to_f32, bf16::from_f32),
            // Weights are real, so a complex number is two floats.
            DType::F32 | DType::C64 => float!(f32, identity, identity::<f32>),
            DType::F64 | DType::C128 => float!(f64, identity, identity::<f64>),
            DType::S8 => integer!(i8 => f32),
            DType::S16 => integer!(i16 => f32),
            DType::S32 => integer!(i32 => f32),
            DType::S64 => integer!(i64 => f64),
            DType::U8 => integer!(u8 => f32),
            DType::U16 => integer!(u16 => f32),
            DType::U32 => integer!(u32 => f32),
            DType::U64 => integer!(u64 => f64),
            _ => unreachable!("it has no result dtype"),
        }
        Ok(())
    }

    /// Whether it can reduce this many terms.
    pub(crate) fn takes(&self, terms: usize) -> bool {
        match self {
            Self::Copy => terms == 1,
            Self::Sum => terms > 0,
            Self::Weighted { weights, .. } => terms > 0 && terms == weights.len(),
        }
    }
}

trait Accumulator:
    Copy + Default + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn nearest(value: f64) -> Self;
}

impl Accumulator for f32 {
    fn nearest(value: f64) -> Self {
        value as f32
    }
}

impl Accumulator for f64 {
    fn nearest(value: f64) -> Self {
        value
    }
}

fn float_sum<const IN: usize, const OUT: usize, A: Accumulator>(
    terms: &[&[u8]],
    out: &mut [u8],
    scale: Option<(&[f64], f64)>,
    load: impl Fn([u8; IN]) -> A + Copy,
    store: impl Fn(A) -> [u8; OUT],
) {
    let Some((weights, divisor)) = scale else { return fold(terms, out, |_| load, A::add, store) };
    let term = |number: usize| {
        let weight = A::nearest(weights[number]);
        move |bytes| load(bytes) * weight
    };
    let divisor = A::nearest(divisor);
    fold(terms, out, term, A::add, |sum| store(sum / divisor));
}

/// `reader` gives the function that reads the elements of a term, by the term's number.
fn fold<const IN: usize, const OUT: usize, A: Copy + Default, R: Fn([u8; IN]) -> A>(
    terms: &[&[u8]],
    out: &mut [u8],
    reader: impl Fn(usize) -> R,
    add: impl Fn(A, A) -> A,
    store: impl Fn(A) -> [u8; OUT],
) {
    let mut sums = [A::default(); BLOCK];
    for (block, out) in out.as_chunks_mut::<OUT>().0.chunks_mut(BLOCK).enumerate() {
        for (number, term) in terms.iter().enumerate() {
            let pairs = sums.iter_mut().zip(&term.as_chunks::<IN>().0[block * BLOCK..]);
            let read = reader(number);
            match number {
                // Starting from zero would lose the sign of -0.0.
                0 => pairs.for_each(|(sum, &bytes)| *sum = read(bytes)),
                _ => pairs.for_each(|(sum, &bytes)| *sum = add(*sum, read(bytes))),
            }
        }
        out.iter_mut().zip(&sums).for_each(|(out, &sum)| *out = store(sum));
    }
}
