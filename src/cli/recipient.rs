//! Public keys, as they are typed or as people save them in files.

use std::io::Read;
use std::path::Path;

use age::cli_common::{ReadError, StdinGuard, read_recipients};
use anyhow::{Context, Result, bail, ensure};
use names::Escaped;

const MAX_FILE_LEN: u64 = 1 << 20;

pub struct Recipient {
    /// The key alone, as a slot stores it.
    pub text: String,
    /// An SSH key's comment.
    pub comment: String,
    pub wrapper: Box<dyn age::Recipient + Send>,
}

impl Recipient {
    /// One key. For a plugin's key, the plugin must be installed.
    pub fn parse(line: &str) -> Result<Self> {
        ensure_public(line)?;
        let words: Vec<_> = line.split_whitespace().collect();
        // A line of authorized_keys may start with options.
        let (text, comment) = match words.windows(2).position(|pair| pair[1].starts_with("AAAA")) {
            Some(at) => (words[at..at + 2].join(" "), words[at + 2..].join(" ")),
            None => (words.first().copied().unwrap_or_default().to_owned(), String::new()),
        };
        let wrapper = match read_recipients(vec![text.clone()], vec![], vec![], None, &mut StdinGuard::new(true)) {
            Ok(mut parsed) => parsed.pop(),
            // These would repeat the line, which may be a secret that was given by mistake.
            Err(ReadError::InvalidRecipientEncoding { .. } | ReadError::InvalidRecipient(_)) => None,
            Err(error) => bail!("{}", error.to_string().trim()),
        };
        let wrapper = wrapper.context("not a public key. Give one that starts with age1, ssh-ed25519 or ssh-rsa")?;
        Ok(Self { text, comment, wrapper })
    }

    /// Each argument is a key, or the path of a file of keys. A key that is given twice counts once.
    pub fn from_arguments(arguments: &[String]) -> Result<Vec<Self>> {
        let mut all = Vec::<Self>::new();
        for argument in arguments {
            ensure_public(argument)?;
            let is_key = ["age1", "ssh-", "ecdsa-", "sk-"].iter().any(|start| argument.trim_start().starts_with(start));
            let found = match is_key && !Path::new(argument).exists() {
                true => Self::from_lines(argument).context("the public key that was given")?,
                false => Self::from_file(argument).with_context(|| Escaped::path(argument).to_string())?,
            };
            for recipient in found {
                if all.iter().all(|other| other.text != recipient.text) {
                    all.push(recipient);
                }
            }
        }
        Ok(all)
    }

    fn from_file(path: &str) -> Result<Vec<Self>> {
        let mut bytes = zeroize::Zeroizing::new(Vec::new());
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes));
        read.context("neither a public key nor a file that can be read")?;
        ensure!(bytes.len() as u64 <= MAX_FILE_LEN, "too large for a file of public keys");
        Self::from_lines(&decode(&bytes))
    }

    fn from_lines(text: &str) -> Result<Vec<Self>> {
        ensure_public(text)?;
        // The second is what `age-keygen` prints.
        let lines = text.lines().map(|line| line.trim().trim_start_matches("Public key:")).zip(1..);
        let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let parsed = keys.map(|(line, number)| Self::parse(line).with_context(|| format!("line {number}")));
        let recipients = parsed.collect::<Result<Vec<_>>>()?;
        ensure!(!recipients.is_empty(), "holds no public key");
        Ok(recipients)
    }
}

fn ensure_public(text: &str) -> Result<()> {
    let marks = ["AGE-SECRET-KEY-", "AGE-PLUGIN-", "PRIVATE KEY-----"];
    ensure!(
        !marks.iter().any(|mark| text.contains(mark)),
        "that is a private key. Give the public one: the .pub file, or what `age-keygen -y` prints"
    );
    Ok(())
}

/// Windows adds a byte order mark, and its PowerShell redirects to UTF-16.
fn decode(bytes: &[u8]) -> String {
    match bytes.strip_prefix(b"\xff\xfe") {
        Some(wide) => {
            let units: Vec<_> = wide.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair)).collect();
            String::from_utf16_lossy(&units)
        }
        None => String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').into(),
    }
}
