//! Formats text for a terminal: escapes what came from a peer or a file, and lays out tables. It
//! returns strings and prints nothing.

/// `text` with whatever a terminal would act on written as an escape. Different texts stay
/// different.
pub fn printable(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'\\') {
        return text.into();
    }
    // Backslashes stay escaped, which keeps different texts apart. Quotes are harmless.
    text.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}

/// Rows as lines of columns. Those in `right` are aligned to the right.
pub fn columns(rows: &[Vec<String>], right: std::ops::Range<usize>) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            if right.contains(&column) {
                format!("{cell:>width$}  ")
            } else {
                format!("{cell:<width$}  ")
            }
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
