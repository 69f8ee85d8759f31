//! The probe latencies as SVG: a group of bars for each workload, on a logarithmic scale.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use ringloop_load::{machine, units};

use crate::experiment::Results;
use crate::names;
use crate::row::{MAX_LATENCY, P50};

const WIDTH: i32 = 1000;
const HEADING_HEIGHT: i32 = 64;
const BAR_HEIGHT: i32 = 15;
const GROUP_HEIGHT: i32 = 3 * BAR_HEIGHT + 13;
/// The x coordinate at which the bars start. It represents `ORIGIN_NANOS`.
const ORIGIN_X: i32 = 450;
const ORIGIN_NANOS: f64 = 1e4;
const PIXELS_PER_DECADE: f64 = 90.0;
pub const FONT: &str = "sans-serif";
/// For io_uring, epoll and the best peer.
pub const COLORS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(86, 180, 233), RGBColor(230, 120, 0)];

pub fn draw_svg(all: &[Results]) -> Result<Option<String>> {
    let metric_of = |results: &Results| match results.experiment.name.split('-').next() {
        Some("quiet") => Some(P50),
        Some("burst") => Some(MAX_LATENCY),
        _ => None,
    };
    let groups: Vec<_> = all.iter().filter_map(|results| Some((results, metric_of(results)?))).collect();
    if groups.is_empty() {
        return Ok(None);
    }
    let label = |side| TextStyle::from((FONT, 15)).pos(Pos::new(side, VPos::Center));
    let mut svg = String::new();
    {
        let size = (WIDTH as u32, (HEADING_HEIGHT + GROUP_HEIGHT * groups.len() as i32) as u32);
        let root = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        root.fill(&WHITE)?;
        root.draw(&Text::new("How long a small request waits on a busy loop", (16, 12), (FONT, 20)))?;
        let subtitle =
            format!("{}. Logarithmic, from 10 µs. Shorter is better.", machine::describe_machine());
        root.draw(&Text::new(subtitle, (16, 38), (FONT, 14)))?;
        for (group, &(results, metric)) in (0..).zip(&groups) {
            let row = &results.experiment.rows[0];
            let top = HEADING_HEIGHT + GROUP_HEIGHT * group;
            root.draw(&Text::new(
                row.title.as_str(),
                (ORIGIN_X - 10, top + 3 * BAR_HEIGHT / 2),
                label(HPos::Right),
            ))?;
            let candidates = names::DEFAULT.into_iter().chain(results.best(row.peers, metric));
            for ((index, name), color) in (0..).zip(candidates).zip(COLORS) {
                let Some(nanos) = results.median(name, metric) else { continue };
                let top = top + BAR_HEIGHT * index;
                let end = ORIGIN_X + ((nanos / ORIGIN_NANOS).log10() * PIXELS_PER_DECADE).max(1.0) as i32;
                root.draw(&Rectangle::new([(ORIGIN_X, top), (end, top + BAR_HEIGHT - 2)], color.filled()))?;
                let prefix = if names::DEFAULT.contains(&name) { "ringloop on " } else { "" };
                let text = format!("{}, {prefix}{name}", units::format_nanos(nanos));
                root.draw(&Text::new(text, (end + 6, top + BAR_HEIGHT / 2), label(HPos::Left)))?;
            }
        }
        root.present()?;
    }
    Ok(Some(svg))
}
