//! Runs the leader's rules on a made-up fabric, and fails unless they find exactly what was planted.
//!
//!     simulate [HOSTS [RAILS [FAULTS [SEED [FOLDER]]]]]
//!
//! With a folder, it writes `fabric.json` and `fabric.svg` there. `/usr/bin/time` gives what the leader costs.

mod model;

use std::{env, error::Error, fs, io::BufWriter, path::Path};

use pinwise_fabric::{output, rules::Settings};

use self::model::{Effect, Fault, Model};

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let number =
        |index: usize, default| args.get(index).map_or(Ok(default), |it| it.parse::<u16>());
    let hosts = number(0, 128)?.max(1).into();
    let mut model = Model::new(hosts, number(1, 2)?.max(1), number(3, 1)?.into());
    let faults = number(2, 8)?;
    model.plant(faults.into());
    if hosts >= 512 && faults > 0 {
        // The last leaf but one has a bad uplink, and no other fault.
        let leaf = hosts / model.leaf - 2;
        model.faults.retain(|fault| fault.ranks(model.leaf).start / model.leaf != leaf);
        model.faults.push(Fault::Uplink { leaf, rail: 0, effect: Effect::Slow(0.4) });
    }

    let report = model.run(Settings::default());
    print!("{}", output::text(&report));
    if let Some(folder) = args.get(4).map(Path::new) {
        output::write_json(&report, BufWriter::new(fs::File::create(folder.join("fabric.json"))?))?;
        fs::write(folder.join("fabric.svg"), output::plot(&report)?)?;
    }

    let expected = model.expected();
    let found = model::found(&report);
    let missed: Vec<_> = expected.difference(&found).collect();
    let invented: Vec<_> = found.difference(&expected).collect();
    println!("{} planted, {} missed, {} invented", expected.len(), missed.len(), invented.len());
    if found != expected {
        return Err(format!("missed {missed:?}, invented {invented:?}").into());
    }
    Ok(())
}
