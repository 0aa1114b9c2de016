//! `byway calibration show`: the ranges of each tensor, drawn under its histogram.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Result;
use byway_calibration::{Histogram, Method, Options, Statistics, Summary};
use clap::{Args, Subcommand};

const PLOT_COLUMNS: usize = 48;
const PLOT_ROWS: usize = 6;
const EIGHTHS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Print each tensor's range by every method, under a plot of its histogram
    Show(ShowArgs),
}

#[derive(Debug, Args)]
pub struct ShowArgs {
    /// A file of byway's or TensorFlow's, or a folder of .pb files
    #[arg(value_name = "FILE")]
    path: PathBuf,
    /// Show only this tensor; may be repeated
    #[arg(long = "name", value_name = "NAME")]
    names: Vec<String>,
    /// Show only this method; may be repeated
    #[arg(long = "method", value_name = "METHOD")]
    methods: Vec<Method>,
    /// The lower percentile of histogram_percentile
    #[arg(long, value_name = "P", default_value_t = Options::default().min_percentile)]
    min_percentile: f32,
    /// The upper one
    #[arg(long, value_name = "P", default_value_t = Options::default().max_percentile)]
    max_percentile: f32,
    /// The width of the quantized integers
    #[arg(long, value_name = "N", default_value_t = Options::default().num_bits)]
    num_bits: i64,
    /// Give ranges that are symmetric about zero
    #[arg(long)]
    symmetric: bool,
    /// Print only the tables
    #[arg(long)]
    no_plots: bool,
}

pub fn main(Command::Show(args): Command) -> Result<i32> {
    let ShowArgs { min_percentile, max_percentile, num_bits, symmetric, .. } = args;
    let options = Options { min_percentile, max_percentile, num_bits, symmetric };
    options.check()?;
    let statistics = Statistics::load(&args.path)?;
    args.names.iter().try_for_each(|name| statistics.summary(name).map(drop))?;
    let names: Vec<_> = if args.names.is_empty() {
        statistics.0.keys().collect()
    } else {
        args.names.iter().collect()
    };
    if names.is_empty() {
        crate::process::say(format_args!("{} has no observed tensor", args.path.display()));
    }
    for name in names {
        let lines = describe(&statistics, name, &args, &options);
        let text: String = lines.iter().flat_map(|line| [line.trim_end(), "\n"]).collect();
        match writeln!(std::io::stdout(), "{text}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            written => written?,
        }
    }
    Ok(0)
}

fn describe(
    statistics: &Statistics,
    name: &str,
    args: &ShowArgs,
    options: &Options,
) -> Vec<String> {
    let summary = &statistics.0[name];
    let has_statistics = |method: &Method| match method {
        Method::MinMax => summary.extremes.is_some(),
        Method::AverageMinMax => summary.average.is_some(),
        _ => summary.histogram.is_some(),
    };
    let methods = match &args.methods[..] {
        [] => Method::ALL.into_iter().filter(has_statistics).collect(),
        chosen => chosen.to_vec(),
    };
    let ranges: Vec<_> = methods.iter().map(|&m| statistics.range(name, m, options)).collect();
    let plot = summary.histogram.as_ref().filter(|_| !args.no_plots);
    let plot = plot.map(|histogram| Plot::new(histogram, ranges.iter().flatten()));
    let row = |method: &str, low: &str, high: &str, picture: &str| {
        format!("  {method:<27} {low:>10} {high:>10}  {picture}")
    };
    let mut lines = vec![heading(name, summary)];
    lines.extend(plot.iter().flat_map(Plot::bars).map(|bars| row("", "", "", &bars)));
    if !methods.is_empty() {
        lines.push(row("method", "min", "max", &plot.as_ref().map(Plot::axis).unwrap_or_default()));
    }
    lines.extend(methods.iter().zip(ranges).map(|(method, range)| match range {
        Ok((low, high)) => {
            let span = plot.as_ref().map(|plot| plot.span(low, high)).unwrap_or_default();
            row(method.name(), &number(low), &number(high), &span)
        }
        Err(error) => row(method.name(), "-", "-", &error.to_string()),
    }));
    lines
}

fn heading(name: &str, summary: &Summary) -> String {
    let totals = summary.totals.unwrap_or_default();
    let facts = [
        (totals.finite, "values"),
        (totals.nan, "NaN"),
        (totals.negative_infinity, "-inf"),
        (totals.positive_infinity, "+inf"),
        (summary.average.map_or(0, |sums| sums.batches), "batches"),
        (summary.channels.len() as u64, "channels"),
        (summary.histogram.as_ref().map_or(0, |histogram| histogram.counts.len() as u64), "bins"),
    ];
    let facts = facts.iter().filter(|fact| fact.0 > 0).map(|(n, what)| format!("{what}: {n}"));
    let facts = facts.collect::<Vec<_>>().join(", ");
    let printable =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let name: String = name.chars().map(printable).collect();
    if facts.is_empty() { name } else { format!("{name}  ({facts})") }
}

/// Five significant digits.
fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        size @ 1e-3..1e5 => {
            format!("{value:.*}", (4 - size.log10().floor() as i32).max(0) as usize)
        }
        _ => format!("{value:.3e}"),
    }
}

/// A histogram and ranges on one axis.
struct Plot<'a> {
    histogram: &'a Histogram,
    low: f64,
    high: f64,
}

impl<'a> Plot<'a> {
    fn new<'b>(histogram: &'a Histogram, ranges: impl Iterator<Item = &'b (f64, f64)>) -> Self {
        let own =
            (histogram.lower, histogram.lower + histogram.width * histogram.counts.len() as f64);
        let (low, high) = ranges.fold(own, |all, range| (all.0.min(range.0), all.1.max(range.1)));
        Self { histogram, low, high }
    }

    /// The rows from the top. A column shows its fullest bin, on a logarithmic scale.
    fn bars(&self) -> Vec<String> {
        let mut heights = [0f64; PLOT_COLUMNS];
        for (bin, count) in self.histogram.counts.iter().enumerate() {
            // A little less than half, so that a bin that ends with a column stays out of the next.
            let (centre, reach) = (self.histogram.centre(bin), self.histogram.width * 0.499);
            for height in &mut heights[self.column(centre - reach)..=self.column(centre + reach)] {
                *height = height.max(count.ln_1p());
            }
        }
        let top = heights.into_iter().fold(0.0, f64::max);
        let eighths = heights.map(|height| (height / top * (8 * PLOT_ROWS) as f64).ceil() as usize);
        let row = |row: usize| {
            eighths.iter().map(|n| EIGHTHS[n.saturating_sub(8 * row).min(8)]).collect()
        };
        (0..PLOT_ROWS).rev().map(row).collect()
    }

    fn axis(&self) -> String {
        let (low, high) = (number(self.low), number(self.high));
        let between = PLOT_COLUMNS - low.len() - high.len();
        format!("{low}{:^between$}{high}", "(log of count)")
    }

    fn span(&self, low: f64, high: f64) -> String {
        let (first, last) = (self.column(low), self.column(high));
        let line = match last.saturating_sub(first) {
            0 => "│".into(),
            length => format!("├{}┤", "─".repeat(length - 1)),
        };
        " ".repeat(first) + &line
    }

    fn column(&self, value: f64) -> usize {
        let share = (value - self.low) / (self.high - self.low);
        ((share * PLOT_COLUMNS as f64) as usize).min(PLOT_COLUMNS - 1)
    }
}
