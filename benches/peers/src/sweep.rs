//! Saturated echo at sizes from 64 B to 1 MiB, and its plot.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use ringloop_load::workload::{LoadPattern, Workload};
use ringloop_load::{machine, units};

use crate::catalog::PEERS;
use crate::experiment::{Experiment, Results};
use crate::latency_plot::{COLORS, FONT};
use crate::names;
use crate::row::Target::{OwnEpoll, Peer};
use crate::row::{AppliesTo, CPU_PER_REQUEST, Metric, RATE, Row};
use crate::servers::measure_echo;

const CONNECTIONS: usize = 64;
const SIZES: [usize; 15] = [
    64, 300, 1500, 2200, 4096, 6000, 8192, 16_384, 24_000, 40_000, 65_536, 100_000, 262_144, 600_000,
    1_048_576,
];

pub fn experiments() -> Vec<Experiment> {
    let build_experiment = |size| {
        let workload = Workload::echo(LoadPattern::Closed, CONNECTIONS, size);
        let against_epoll = |label, metric, ratio| {
            Row::new(format!("Ring against epoll, {label}: {workload}"), metric, OwnEpoll(ratio))
                .applies_to(AppliesTo::Ring)
        };
        let mut rows = vec![
            Row::new(format!("Saturated echo, {workload}"), RATE, Peer(1.0)).peers(PEERS),
            against_epoll("rate", RATE, 1.0),
        ];
        if size <= 4096 {
            rows.push(against_epoll("CPU", CPU_PER_REQUEST, 0.9));
        }
        Experiment::new(format!("sweep-{size}"), measure_echo(workload), rows)
    };
    SIZES.map(build_experiment).into()
}

pub fn draw_svg(all: &[Results]) -> Result<Option<String>> {
    let size_of = |results: &Results| results.experiment.name.strip_prefix("sweep-")?.parse().ok();
    let sweep: Vec<(f64, _)> = all.iter().filter_map(|results| Some((size_of(results)?, results))).collect();
    if sweep.is_empty() {
        return Ok(None);
    }
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (1000, 440)).into_drawing_area();
        root.fill(&WHITE)?;
        let title = format!("Echo on {CONNECTIONS} connections, against the fastest peer at each size");
        root.draw(&Text::new(title, (16, 12), (FONT, 20)))?;
        root.draw(&Text::new(machine::describe_machine(), (16, 38), (FONT, 14)))?;
        let (left, right) = root.margin(60, 0, 0, 0).split_horizontally(500);
        draw_ratios(&left, "Requests per second. Higher is better.", RATE, &sweep)?;
        draw_ratios(&right, "Server CPU for each request. Lower is better.", CPU_PER_REQUEST, &sweep)?;
        root.present()?;
    }
    Ok(Some(svg))
}

fn draw_ratios(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    caption: &str,
    metric: Metric,
    sweep: &[(f64, &Results)],
) -> Result<()> {
    let ratios = |name: Option<&str>| -> Vec<(f64, f64)> {
        let point = |&(size, results): &(f64, &Results)| {
            let best = results.best(PEERS, RATE)?;
            let Some(name) = name else { return Some((size.log2(), 1.0)) };
            let ratio =
                results.ratio(name, best, metric).or_else(|| results.ratio_of_medians(name, best, metric));
            Some((size.log2(), ratio?))
        };
        sweep.iter().filter_map(point).collect()
    };
    let [ring, epoll] = names::DEFAULT.map(Some);
    let lines = [("ringloop on io_uring", ring), ("ringloop on epoll", epoll), ("fastest peer", None)];
    let lines = lines.map(|(label, name)| (label, ratios(name)));
    let values = lines.iter().flat_map(|(_, points)| points).map(|&(_, ratio)| ratio);
    let margin = values.map(|ratio| (ratio - 1.0).abs()).fold(0.25, f64::max) + 0.05;
    let mut chart = ChartBuilder::on(area)
        .caption(caption, (FONT, 16))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(44)
        .build_cartesian_2d(5.5..20.8, (1.0 - margin).max(0.0)..1.0 + margin)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style((FONT, 13))
        .x_label_formatter(&|power: &f64| units::format_bytes(power.exp2()))
        .y_label_formatter(&|ratio| format!("{ratio:.1}x"))
        .draw()?;
    for ((label, points), color) in lines.into_iter().zip(COLORS).rev() {
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, color.filled())))?;
        let line = chart.draw_series([PathElement::new(points, color.stroke_width(2))])?;
        line.label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], color.stroke_width(2)));
    }
    let corner = SeriesLabelPosition::UpperLeft;
    chart.configure_series_labels().position(corner).label_font((FONT, 14)).background_style(WHITE).draw()?;
    Ok(())
}
