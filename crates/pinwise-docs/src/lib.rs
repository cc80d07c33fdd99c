//! The project's Markdown pages, as its tests read them.
//!
//! | In a page | Is checked by |
//! |---|---|
//! | A `rust` block | Being a doctest of this crate |
//! | A `pinwise` command in an `sh` block, after `$` in a `console` block, or in a sentence | The program's parser, in `pinwise-cli`'s unit tests |
//! | An `sh run` block | Being run in a network namespace, in `pinwise-cli`'s `program` tests |
//! | The tutorial | Being followed from `cargo new`, in those tests; and as the `hello-rdma` binary, in the lab |
//! | A link, with its anchor; an error's text in `troubleshooting.md` | This crate's tests |

#[cfg(test)]
mod tests;
#[cfg(test)]
mod threads;

use std::{
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// Makes the Rust blocks of these pages doctests.
macro_rules! doctests {
    ($($module:ident: $name:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../../", $name))]
            mod $module {}
        )*
        #[cfg(test)]
        const DOCTESTED: &[&str] = &[$($name),*];
    };
}

doctests! {
    readme: "README.md",
    recipes: "docs/recipes.md",
    cards: "docs/reference/cards.md",
    metrics: "docs/reference/metrics.md",
    nfs: "docs/reference/nfs.md",
    nfs_folders: "docs/reference/nfs-folders.md",
    pool: "docs/reference/pool.md",
    rds: "docs/reference/rds.md",
    stat: "docs/reference/stat.md",
    stream: "docs/reference/stream.md",
    transfer: "docs/reference/transfer.md",
}

/// The page whose Rust blocks are the parts of one program, and so no doctests.
pub const TUTORIAL: &str = "docs/tutorial.md";

/// The root of the repository.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The files at any depth under `folder` whose names end in `suffix`, as paths from the root.
pub fn files(folder: &str, suffix: &str) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root().join(folder)).expect(folder) {
        let entry = entry.unwrap();
        let name = format!("{folder}/{}", entry.file_name().display());
        if entry.path().is_dir() {
            found.extend(files(&name, suffix));
        } else if name.ends_with(suffix) {
            found.push(name);
        }
    }
    found
}

/// A block of code.
#[derive(Debug)]
pub struct Block {
    /// What follows its opening fence, such as `sh run`.
    pub info: String,
    /// Its lines.
    pub text: String,
}

/// What can be checked in one page.
#[derive(Debug, Default)]
pub struct Page {
    /// Its path from the repository's root.
    pub name: String,
    /// Its blocks of code.
    pub blocks: Vec<Block>,
    /// The code within its sentences and tables.
    pub spans: Vec<String>,
    /// The targets of its links and images.
    pub links: Vec<String>,
    /// The text of its headings.
    pub headings: Vec<String>,
}

impl Page {
    /// The README, the security notes and every page under `docs/`.
    pub fn manual() -> impl Iterator<Item = Self> {
        let names = files("docs", ".md").into_iter();
        names.chain(["README.md", "SECURITY.md"].map(Into::into)).map(|name| Self::read(&name))
    }

    /// The page at this path from the repository's root.
    pub fn read(name: &str) -> Self {
        let markdown = fs::read_to_string(root().join(name)).expect(name);
        let mut page = Self { name: name.into(), ..Self::default() };
        let mut text = String::new();
        let mut info = String::new();
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    info = match kind {
                        CodeBlockKind::Fenced(info) => info.to_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Text(more) => text += &more,
                Event::Code(span) => {
                    text += &span;
                    page.spans.push(span.to_string());
                }
                Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.push(Block { info: info.clone(), text: text.clone() });
                }
                _ => {}
            }
        }
        page
    }

    /// The lines in its blocks that a reader is to type.
    pub fn shell_lines(&self) -> impl Iterator<Item = &str> {
        self.blocks.iter().flat_map(|block| {
            block.text.lines().filter_map(|line| match block.info.split(' ').next() {
                Some("sh" | "") => Some(line),
                Some("console") => line.strip_prefix("$ "),
                _ => None,
            })
        })
    }
}

/// The words of each command in a line of shell, without comments and redirections.
pub fn commands(line: &str) -> Vec<Vec<String>> {
    let words = Vec::from_iter(shlex::Shlex::new(line));
    let commands = words.split(|word| ["|", "&", "&&"].contains(&word.as_str()));
    commands
        .map(|words| words.iter().take_while(|word| !word.starts_with('>')).cloned().collect())
        .collect()
}
