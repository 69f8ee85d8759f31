//! Column-aligned Markdown tables.

/// The placeholder for a missing value.
pub const NOT_AVAILABLE: &str = "n/a";

/// Formats `value`, or returns `NOT_AVAILABLE` for `None`.
pub fn format_cell(value: Option<f64>, format: impl Fn(f64) -> String) -> String {
    value.map_or_else(|| NOT_AVAILABLE.to_owned(), format)
}

/// The first `label_count` columns are left-aligned, and the others right-aligned.
pub fn render_table(header: &[&str], label_count: usize, rows: &[Vec<String>]) -> String {
    let header: Vec<String> = header.iter().map(ToString::to_string).collect();
    let width_of = |column: usize| {
        let cells = rows.iter().chain([&header]).map(|row| row[column].chars().count());
        cells.fold(2, usize::max)
    };
    let widths: Vec<usize> = (0..header.len()).map(width_of).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if column < label_count { format!("| {cell:<width$} ") } else { format!("| {cell:>width$} ") }
        });
        cells.collect::<String>() + "|\n"
    };
    let rule = widths
        .iter()
        .enumerate()
        .map(|(column, width)| "-".repeat(width - 1) + if column < label_count { "-" } else { ":" });
    [&header, &rule.collect()].into_iter().chain(rows).map(line).collect()
}
