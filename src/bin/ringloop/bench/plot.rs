//! Latency percentile curves as SVG: a panel for each workload, a curve for each server.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use ringloop_load::stats::Latencies;
use ringloop_load::table::format_cell;
use ringloop_load::units;

use super::report::{Report, WorkloadReport};
use super::text::to_single_line;

const PANEL_WIDTH: u32 = 560;
const PANEL_HEIGHT: u32 = 320;
const HEADING_HEIGHT: u32 = 64;
const MAX_HEADING_LEN: usize = 70;
const FONT: &str = "sans-serif";

/// The Okabe-Ito palette, which is safe for color blindness.
const COLORS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 120, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// The x axis is `1 / (1 - quantile)`, so 100 is the 99th percentile.
const INVERSE_TAILS: [f64; 5] = [2.0, 10.0, 100.0, 1000.0, 10_000.0];
const INVERSE_TAIL_RANGE: Range<f64> = INVERSE_TAILS[0]..INVERSE_TAILS[4];
const POINT_COUNT: u32 = 160;
const LEGEND_HEADROOM: f64 = 1.5;
const MAX_TICKS: usize = 9;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn draw_svg(report: &Report) -> Result<String> {
    let has_latencies =
        |workload: &&WorkloadReport| workload.results.iter().all(|stats| stats.p50_ns.is_some());
    let workloads: Vec<_> = report.workloads.iter().filter(has_latencies).collect();
    let columns = workloads.len().clamp(1, 2);
    let rows = workloads.len().div_ceil(columns);
    let size = (PANEL_WIDTH * columns as u32, HEADING_HEIGHT + PANEL_HEIGHT * rows as u32);
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        let (heading, panels) = root.split_vertically(HEADING_HEIGHT);
        draw_heading(&heading, report)?;
        for (panel, workload) in panels.split_evenly((rows, columns)).iter().zip(workloads) {
            draw_panel(panel, workload)?;
        }
        root.present()?;
    }
    Ok(svg)
}

fn draw_heading(area: &Area<'_>, report: &Report) -> Result<()> {
    let mut title = format!("Latency of {}", report.describe_server());
    if let Some((end, _)) = title.char_indices().nth(MAX_HEADING_LEN) {
        title.replace_range(end.., "…");
    }
    area.draw(&Text::new(title, (16, 14), (FONT, 18)))?;
    let subtitle = to_single_line(&format!("{}, {} wait. Lower is better.", report.machine, report.wait));
    area.draw(&Text::new(subtitle, (16, 40), (FONT, 14)))?;
    Ok(())
}

fn draw_panel(area: &Area<'_>, workload: &WorkloadReport) -> Result<()> {
    let curves: Vec<_> = workload.results.iter().map(|stats| compute_curve(&stats.latencies)).collect();
    let heights = || curves.iter().flatten().map(|(_, nanos)| *nanos);
    let ticks =
        compute_ticks(heights().fold(f64::MAX, f64::min), heights().fold(0.0, f64::max) * LEGEND_HEADROOM);
    let y_axis = (ticks[0]..ticks[ticks.len() - 1]).log_scale().with_key_points(ticks);
    let x_axis = INVERSE_TAIL_RANGE.log_scale().with_key_points(INVERSE_TAILS.into());
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}: {}", workload.name, workload.description), (FONT, 16))
        .margin(12)
        .margin_right(32)
        .x_label_area_size(28)
        .y_label_area_size(64)
        .build_cartesian_2d(x_axis, y_axis)?;
    chart
        .configure_mesh()
        .x_label_formatter(&|inverse_tail| format!("p{}", to_percentile(*inverse_tail)))
        .y_label_formatter(&|nanos| units::format_nanos(*nanos))
        .label_style((FONT, 14))
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.12))
        .draw()?;
    for ((curve, stats), color) in curves.iter().zip(&workload.results).zip(COLORS.iter().cycle()) {
        let style = color.stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve.iter().copied(), style))?
            .label(format!("{}, p50 {}", stats.server, format_cell(stats.p50_ns, units::format_nanos)))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE.mix(0.8))
        .label_font((FONT, 14))
        .draw()?;
    Ok(())
}

/// Stops at the highest percentile that the sample count supports: p99 for 100 samples.
fn compute_curve(latencies: &Latencies) -> Vec<(f64, f64)> {
    let Range { start, end } = INVERSE_TAIL_RANGE;
    (0..=POINT_COUNT)
        .map(|point| start * (end / start).powf(f64::from(point) / f64::from(POINT_COUNT)))
        .take_while(|inverse_tail| *inverse_tail <= start.max(latencies.count() as f64))
        .filter_map(|inverse_tail| {
            Some((inverse_tail, latencies.percentile(to_percentile(inverse_tail))?.max(1.0)))
        })
        .collect()
}

fn to_percentile(inverse_tail: f64) -> f64 {
    100.0 - 100.0 / inverse_tail
}

/// Returns ticks that enclose `lowest..=highest`: the 1-2-5 series, or powers of ten if that exceeds
/// `MAX_TICKS`.
fn compute_ticks(lowest: f64, highest: f64) -> Vec<f64> {
    let enclose = |steps: &[f64]| {
        let all: Vec<f64> =
            (0..14).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power))).collect();
        let first = all.partition_point(|tick| *tick <= lowest) - 1;
        all[first..=all.partition_point(|tick| *tick <= highest)].to_vec()
    };
    let fine = enclose(&[1.0, 2.0, 5.0]);
    if fine.len() <= MAX_TICKS { fine } else { enclose(&[1.0]) }
}
