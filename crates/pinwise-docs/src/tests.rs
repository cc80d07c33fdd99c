use super::*;

/// The anchor that GitHub and its like give a heading.
fn anchor(heading: &str) -> String {
    let kept = heading.chars().filter(|&it| it.is_alphanumeric() || " -_".contains(it));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

fn leads_somewhere(page: &Page, link: &str) -> bool {
    let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
    let own = Path::new(&page.name);
    let target = if file.is_empty() { own.into() } else { own.with_file_name(file) };
    let headings = || Page::read(target.to_str().unwrap()).headings;
    root().join(&target).exists()
        && (wanted.is_empty() || headings().iter().any(|heading| anchor(heading) == wanted))
}

#[test]
fn every_link_and_anchor_leads_somewhere() {
    let mut broken = Vec::new();
    let others = ["CHANGELOG.md", "CONTRIBUTING.md", "fuzz/README.md", "lab/README.md"];
    for page in Page::manual().chain(others.map(Page::read)) {
        let relative = page.links.iter().filter(|link| !link.contains("://"));
        let lost = relative.filter(|link| !leads_somewhere(&page, link));
        broken.extend(lost.map(|link| format!("{}: {link}", page.name)));
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_page_is_linked_from_its_index() {
    for page in Page::manual().filter(|page| page.name != "README.md") {
        let (index, link) = if page.name.starts_with("docs/contributing/") {
            ("CONTRIBUTING.md", &*page.name)
        } else if let Some(name) = page.name.strip_prefix("docs/reference/")
            && name != "README.md"
        {
            ("docs/reference/README.md", name)
        } else {
            ("README.md", &*page.name)
        };
        let links = Page::read(index).links;
        assert!(links.iter().any(|it| it == link), "{index} has no link to {}", page.name);
    }
}

/// The crates' source without its unit tests, and with each continued string on one line.
fn source() -> String {
    let mut all = String::new();
    for name in files("crates", ".rs") {
        if !name.contains("/src/") || name.ends_with("/tests.rs") {
            continue;
        }
        let text = fs::read_to_string(root().join(name)).unwrap();
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        for line in code.lines().map(str::trim_start).filter(|line| !line.starts_with("//")) {
            match line.strip_suffix('\\') {
                Some(start) => all += start,
                None => all.extend([line, "\n"]),
            }
        }
    }
    all
}

/// Each row starts with an error's text, in which `…` stands for what varies.
#[test]
fn every_error_that_troubleshooting_quotes_is_in_the_source() {
    let source = source();
    let page = fs::read_to_string(root().join("docs/troubleshooting.md")).unwrap();
    let cells = page.lines().filter_map(|line| line.split('|').nth(1));
    let quotes = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let fragments = Vec::from_iter(quotes.flat_map(|quote| quote.split('…')).map(str::trim));
    let missing = Vec::from_iter(fragments.iter().filter(|&&it| !source.contains(it)));
    assert!(missing.is_empty(), "{missing:#?}");
    assert!(fragments.len() > 40, "only {} fragments were found", fragments.len());
}

/// Each row of that table links a file, with the name of a function in it as the link's text.
#[test]
fn every_function_in_the_guide_to_the_source_is_in_its_file() {
    let page = fs::read_to_string(root().join("docs/verbs.md")).unwrap();
    let (_, table) = page.split_once("## Where in the source").unwrap();
    let links = Vec::from_iter(table.split("[`").skip(1));
    for link in &links {
        let (name, rest) = link.split_once("`](").unwrap();
        let (file, _) = rest.split_once(')').unwrap();
        let code = fs::read_to_string(root().join("docs").join(file)).expect(file);
        let function = name.rsplit("::").next().unwrap();
        assert!(code.contains(&format!("fn {function}")), "{file} has no function {name}");
    }
    assert!(links.len() > 5, "only {} links were found", links.len());
}

#[test]
fn every_rust_block_is_a_doctest() {
    for page in Page::manual().filter(|page| page.name != TUTORIAL) {
        for block in page.blocks.iter().filter(|block| block.info.starts_with("rust")) {
            assert!(DOCTESTED.contains(&&*page.name), "add {} to `doctests!`", page.name);
            assert!(!block.info.contains("ignore"), "{} has a block that is ignored", page.name);
        }
    }
}

#[test]
fn a_line_is_split_into_its_commands() {
    let line = "tar -c 'a b' | pinwise nfs put - URL >log & # a comment";
    assert_eq!(
        commands(line)[..2],
        [&["tar", "-c", "a b"][..], &["pinwise", "nfs", "put", "-", "URL"]]
    );
}
