//! Sizes as people type and read them, and the memory that this machine has.

/// An equal share of 90% of the memory that this machine or container has.
pub fn default_budget(workers: u32) -> u64 {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let kilobytes =
        read("/proc/meminfo").split_whitespace().nth(1).and_then(|n| n.parse::<u64>().ok());
    let groups = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = groups.into_iter().filter_map(|path| read(path).trim().parse().ok());
    let total = limits.chain(kilobytes.map(|n| n * 1024)).min().unwrap_or(u64::MAX);
    total / 10 * 9 / u64::from(workers)
}

/// Parses `1024`, `512M`, `1.5 GiB` or `2gb`. Only `kB`, `MB` and so on are powers of 1000.
pub fn parse(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = unit.chars().next().and_then(|letter| "kmgt".find(letter)).map(|n| n as i32 + 1);
    let scale = match (power, unit.get(1..).unwrap_or_default()) {
        (None, _) if ["", "b"].contains(&unit) => Some(1.0),
        (Some(power), "" | "i" | "ib") => Some(1024f64.powi(power)),
        (Some(power), "b") => Some(1000f64.powi(power)),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    let bytes = bytes.filter(|bytes| (1.0..1e19).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or_else(|| "expected a size such as 512MiB or 16GB".into())
}

/// Formats a number of bytes for a table.
pub fn show(bytes: f64) -> String {
    let power = ((bytes.max(1.0).log2() / 10.0) as usize).min(4);
    let digits = usize::from(power > 0);
    format!(
        "{:.digits$} {}",
        bytes / 1024f64.powi(power as i32),
        ["B", "KiB", "MiB", "GiB", "TiB"][power]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_type_them() {
        let sizes = [
            ("7", 7),
            ("2k", 2048),
            (" 1.5 GiB", 3 << 29),
            ("2gb", 2_000_000_000),
            ("1e3", 1000),
            ("4Mi", 4 << 20),
        ];
        for (typed, bytes) in sizes {
            assert_eq!(parse(typed), Ok(bytes), "{typed}");
        }
        for typed in ["", "0", "-1G", "GiB", "3 parsecs", "1é", "nan"] {
            assert!(parse(typed).is_err(), "{typed}");
        }
    }
}
