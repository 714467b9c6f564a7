//! The table and the chart in docs/.

use std::fmt::Write;

use anyhow::{Context, Result};

use super::systems::{Role, System};
use crate::shell;

const BEGIN: &str = "<!-- cargo xtask bench writes from here -->\n";
const END: &str = "<!-- to here -->";

/// In seconds.
#[derive(Clone, Copy)]
pub struct Cost {
    pub wall: f64,
    pub cpu: f64,
}

impl Cost {
    pub fn median(mut runs: Vec<Self>) -> Self {
        runs.sort_by(|one, other| one.wall.total_cmp(&other.wall));
        runs[runs.len() / 2]
    }
}

pub struct Row {
    pub workload: &'static str,
    /// In the order of the systems.
    pub costs: Vec<Cost>,
}

impl Row {
    /// How many times faster than the fastest peer each of cryptfs's configurations is. `None` for other systems.
    fn speedups(&self, systems: &[&System]) -> Vec<Option<f64>> {
        let all = || systems.iter().zip(&self.costs);
        let best = all().filter(|(system, _)| system.role == Role::Peer).map(|(_, cost)| cost.wall).reduce(f64::min);
        all().map(|(system, cost)| best.filter(|_| system.role == Role::Cryptfs).map(|best| best / cost.wall)).collect()
    }
}

pub fn table(systems: &[&System], rows: &[Row]) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let with_first = |first: &str, rest: Vec<String>| line([first.to_owned()].into_iter().chain(rest).collect());
    let mut text = with_first("Seconds (CPU seconds)", systems.iter().map(|system| system.name.into()).collect());
    text += &with_first("---", vec!["--:".into(); systems.len()]);
    let ratio = |speedup: Option<f64>| speedup.map_or_else(String::new, |speedup| format!(" **{speedup:.1}x**"));
    for row in rows {
        let cells = row
            .costs
            .iter()
            .zip(row.speedups(systems))
            .map(|(cost, speedup)| format!("{:.3} ({:.2}){}", cost.wall, cost.cpu, ratio(speedup)));
        text += &with_first(row.workload, cells.collect());
    }
    let mean = |column: usize| {
        let logs: Option<f64> = rows.iter().map(|row| row.speedups(systems)[column].map(f64::ln)).sum();
        ratio(logs.map(|sum| (sum / rows.len() as f64).exp())).trim().to_owned()
    };
    text + &with_first("geometric mean", (0..systems.len()).map(mean).collect())
}

/// One bar per workload and configuration, on a logarithmic axis that starts at the fastest peer.
fn chart(systems: &[&System], rows: &[Row]) -> Result<String> {
    const COLOURS: [&str; 4] = ["#1f6fb2", "#e08a1e", "#777", "#2a9d6a"];
    let x = |speedup: f64| 340.0 + 85.0 * speedup.clamp(0.5, 16.0).log2();
    let bottom = 70 + 28 * rows.len();
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="730" height="{}" font-family="sans-serif" font-size="12">"#,
        bottom + 25
    );
    svg += "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n<text x=\"10\" y=\"20\" font-size=\"14\">Times faster than the fastest peer</text>\n";
    for tick in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        let (at, colour) = (x(tick), if tick == 1.0 { "black" } else { "#ccc" });
        writeln!(
            svg,
            r#"<path d="M{at} 62V{bottom}" stroke="{colour}"/><text x="{at}" y="{}" text-anchor="middle">{tick}x</text>"#,
            bottom + 15
        )?;
    }
    for (index, system) in systems.iter().filter(|system| system.role == Role::Cryptfs).enumerate() {
        writeln!(
            svg,
            r#"<text x="{}" y="45" fill="{}">■ {}</text>"#,
            10 + 170 * index,
            COLOURS[index % COLOURS.len()],
            system.name
        )?;
    }
    for (top, row) in (68..).step_by(28).zip(rows) {
        writeln!(svg, r#"<text x="245" y="{}" text-anchor="end">{}</text>"#, top + 16, row.workload)?;
        for (index, speedup) in row.speedups(systems).into_iter().flatten().enumerate() {
            let (from, to, colour) = (x(1.0), x(speedup), COLOURS[index % COLOURS.len()]);
            writeln!(svg, r#"<path d="M{from} {}H{to:.0}" stroke="{colour}" stroke-width="6"/>"#, top + 3 + 6 * index)?;
        }
    }
    Ok(svg + "</svg>\n")
}

fn machine() -> Result<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo")?;
    let model = info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("unknown", |(_, model)| model);
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let store =
        shell::output(std::process::Command::new("findmnt").args(["-no", "FSTYPE", "-T"]).arg(std::env::temp_dir()))?;
    let (cores, version) =
        (std::thread::available_parallelism()?, release.trim().split('-').next().unwrap_or_default());
    Ok(format!("{cores} cores ({model}), Linux {version}, {store}"))
}

pub fn write_docs(systems: &[&System], rows: &[Row], rounds: u8) -> Result<()> {
    let docs = shell::workspace().join("docs");
    let page = std::fs::read_to_string(docs.join("speed.md"))?;
    let (before, after) =
        page.split_once(BEGIN).zip(page.split_once(END)).context("docs/speed.md has lost its marks")?;
    let figures = format!("{}; median of {rounds}.\n\n{}", machine()?, table(systems, rows));
    std::fs::write(docs.join("speed.md"), format!("{}{BEGIN}{figures}{END}{}", before.0, after.1))?;
    Ok(std::fs::write(docs.join("speed.svg"), chart(systems, rows)?)?)
}
