//! Parses the amounts in a container's `resources`, and counts the accelerators among them.

use std::iter::Sum;

use serde_json::Value;

/// Kubernetes rounds every quantity up to a multiple of 10^-9.
const DECIMAL_PLACES: i32 = 9;
const NANOS_PER_UNIT: u128 = 10_u128.pow(DECIMAL_PLACES as u32);
/// From 1000^-3 upwards.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// From 1024^1 upwards.
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// A non-negative Kubernetes quantity, such as `100m` or `32Mi`, in units of 10^-9. Arithmetic
/// saturates.
///
/// It is an integer because admission must add and compare amounts exactly as the API server does.
/// In floating point, 200m + 100m exceeds 300m, and `700m` differs from `0.7`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity(u128);

impl Quantity {
    pub const ZERO: Self = Self(0);

    pub const fn from_units(units: u64) -> Self {
        Self(units as u128 * NANOS_PER_UNIT)
    }

    /// Parses a JSON string or number. Returns `None` for a negative or malformed value.
    pub fn parse(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Self::parse_text(text),
            Value::Number(number) => Self::parse_text(&number.to_string()),
            _ => None,
        }
    }

    fn parse_text(text: &str) -> Option<Self> {
        let text = text.strip_prefix('+').unwrap_or(text);
        let suffix = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let number = &text[..text.len() - suffix.len()];
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let (multiplier, exponent) = parse_suffix(suffix)?;

        let mantissa = digits.saturating_mul(multiplier);
        let exponent = exponent.saturating_add(DECIMAL_PLACES - fraction.len() as i32);
        let scale = 10_u128.saturating_pow(exponent.unsigned_abs());
        Some(Self(if exponent < 0 {
            mantissa.div_ceil(scale)
        } else {
            mantissa.saturating_mul(scale)
        }))
    }

    /// Returns the number of whole units, rounded down.
    pub fn to_units(self) -> u32 {
        u32::try_from(self.0 / NANOS_PER_UNIT).unwrap_or(u32::MAX)
    }

    /// Whether `self / divisor` is defined and at most `max_ratio`.
    pub fn is_within_ratio(self, divisor: Self, max_ratio: Self) -> bool {
        divisor > Self::ZERO
            && self.0.saturating_mul(NANOS_PER_UNIT) <= divisor.0.saturating_mul(max_ratio.0)
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        Self(amounts.fold(0, |total, amount| total.saturating_add(amount.0)))
    }
}

/// Returns the suffix's binary multiplier and its power of ten.
fn parse_suffix(suffix: &str) -> Option<(u128, i32)> {
    if let Some(index) = DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((1, 3 * (index as i32 - 3)));
    }
    if let Some(index) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Some((1024_u128.pow(index as u32 + 1), 0));
    }
    Some((1, suffix.strip_prefix(['e', 'E'])?.parse().ok()?))
}

/// Words that identify an accelerator in a resource name, without any model number.
const DEVICE_WORDS: [&str; 16] = [
    "gpu",
    "gpus",
    "vgpu",
    "pgpu",
    "mig",
    "tpu",
    "tpus",
    "npu",
    "vnpu",
    "gaudi",
    "neuron",
    "neuroncore",
    "neurondevice",
    "ascend",
    "mlu",
    "vmlu",
];
/// The devices of a plugin whose domain names the accelerator, such as `gpu.intel.com/i915` or
/// `cloud-tpus.google.com/v3`, without any model number.
const MODELS: [&str; 5] = ["i", "xe", "accel", "v", "preemptible-v"];
/// Substrings of the resources that measure a part of a device.
const FRACTION_UNITS: [&str; 7] = ["mem", "core", "milli", "percent", "ratio", "util", "tile"];
/// Koordinator counts 100 for each device.
const PERCENT_RESOURCE: &str = "koordinator.sh/gpu";

/// Returns the number of whole accelerators in `amount` of the extended resource `name`.
///
/// Device plugins also advertise parts of a device, such as `gpu.intel.com/millicores` or
/// `nvidia.com/gpumem`. Those count as 0.
pub fn count_accelerators(name: &str, amount: u32) -> u32 {
    if name == PERCENT_RESOURCE {
        return amount.div_ceil(100);
    }
    let Some((domain, resource)) = name.split_once('/') else {
        return 0;
    };
    let resource = resource.to_ascii_lowercase();
    let model = resource.trim_end_matches(|c: char| c.is_ascii_digit());
    // A NeuronCore runs a process of its own, as a whole device does.
    let is_fraction =
        resource != "neuroncore" && FRACTION_UNITS.iter().any(|unit| resource.contains(unit));
    let is_device =
        has_device_word(&resource) || (has_device_word(domain) && MODELS.contains(&model));
    if is_device && !is_fraction { amount } else { 0 }
}

/// Whether the DRA device class `name`, such as `gpu.nvidia.com`, selects accelerators.
pub fn is_accelerator_class(name: &str) -> bool {
    has_device_word(name)
}

fn has_device_word(name: &str) -> bool {
    let mut words = name.split(|c: char| !c.is_ascii_alphabetic());
    words.any(|word| DEVICE_WORDS.contains(&word))
}
