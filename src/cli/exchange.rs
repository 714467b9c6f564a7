//! `cryptfs import` and `cryptfs export`.

use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use transfer::Source;

use super::moving::{explain, open_tree, watch};
use super::recipient::Recipient;
use super::secret::Secret;
use super::target::{Target, ensure_outside_stores, is_store};
use super::terminal::{quoted, shown, tell};
use crate::mounts::real_path;

/// Copy a file, or what is in a directory, into an unmounted vault
#[derive(clap::Args)]
pub struct Import {
    source: PathBuf,
    vault: PathBuf,
    /// Where in the vault it goes [default: the top]
    path: Option<PathBuf>,
    #[command(flatten)]
    secret: Secret,
}

impl Import {
    pub fn run(self) -> Result<()> {
        self.source.symlink_metadata().with_context(|| shown(&self.source))?;
        let target = Target::find(&self.vault)?;
        let (vault, path) = (target.exclusive_vault()?, self.path.unwrap_or_default());
        // Below the top, a vault's ciphertext is files like any others.
        let (source, goes_to_top) = (real_path(&self.source)?, path.file_name().is_none());
        ensure!(
            !goes_to_top || source == target.path || !is_store(&source),
            "{} is a vault that is not mounted there. Mount it with `cryptfs-mount {}`, and import from its mount point",
            shown(&source),
            quoted(&source)
        );
        let tree = open_tree(&target, &vault, &self.secret, true)?;
        let import = |progress: transfer::OnProgress| transfer::import(&self.source, &vault, &tree, &path, progress);
        let imported = watch(&target, ("Importing", "Imported"), import);
        imported.and(target.explain(tree.close().finish()))
    }
}

/// Copy files out of an unmounted vault, or encrypt one file for someone else
#[derive(clap::Args)]
pub struct Export {
    vault: PathBuf,
    /// The plain directory or file to write. With --to, `-` is standard output
    dest: PathBuf,
    /// The directory or file in the vault [default: everything]
    path: Option<PathBuf>,
    /// Write one file that `age --decrypt` opens: an age or SSH public key, or a file of them
    #[arg(long, value_name = "RECIPIENT", requires = "path")]
    to: Vec<String>,
    #[command(flatten)]
    secret: Secret,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let (target, path) = (Target::find(&self.vault)?, self.path.clone().unwrap_or_default());
        if !self.goes_to_standard_output() {
            ensure_outside_stores(&self.dest)?;
        }
        if !self.to.is_empty() {
            return self.seal_for_recipients(&target, &path);
        }
        let vault = target.exclusive_vault()?;
        let tree = open_tree(&target, &vault, &self.secret, false)?;
        watch(&target, ("Exporting", "Exported"), |progress| {
            transfer::export(&vault, &tree, &path, &self.dest, progress)
        })
    }

    fn goes_to_standard_output(&self) -> bool {
        !self.to.is_empty() && self.dest == Path::new("-")
    }

    fn seal_for_recipients(&self, target: &Target, path: &Path) -> Result<()> {
        let recipients = Recipient::from_arguments(&self.to)?;
        let encryptor = age::Encryptor::with_recipients(recipients.iter().map(|recipient| &*recipient.wrapper as _))?;
        let tree = open_tree(target, &target.vault()?, &self.secret, false)?;
        let source = explain(target, Source::open(&tree, path))?;
        source.note().inspect(|note| tell(note));
        let seal = |out: &mut dyn Write| -> Result<()> {
            let mut writer = encryptor.wrap_output(BufWriter::new(out))?;
            explain(target, source.write_to(&mut writer))??;
            Ok(writer.finish()?.flush()?)
        };
        if self.goes_to_standard_output() {
            ensure!(!std::io::stdout().is_terminal(), "an age file is not text. Redirect the output, or name a file");
            return seal(&mut std::io::stdout());
        }
        if transfer::names_a_directory(&self.dest) && !self.dest.is_dir() {
            std::fs::create_dir(self.dest.components().as_path()).with_context(|| shown(&self.dest))?;
        }
        let dest = match path.file_name().filter(|_| self.dest.is_dir()) {
            Some(name) => self.dest.join(name).with_added_extension("age"),
            None => self.dest.clone(),
        };
        let mut file = match File::options().write(true).create_new(true).mode(0o644).open(&dest) {
            Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                bail!("{}: exists already, and was left alone. Choose another name", shown(&dest))
            }
            file => file.with_context(|| shown(&dest))?,
        };
        let written =
            seal(&mut file).and_then(|()| Ok(file.sync_all()?)).inspect_err(|_| _ = std::fs::remove_file(&dest));
        written.with_context(|| format!("cannot write {}", shown(&dest)))?;
        tell(format_args!("The recipient opens it with `age --decrypt -i KEY-FILE {}`.", quoted(&dest)));
        Ok(())
    }
}
