//! Covers each of the kernel's verdicts on the processor's flaws that the host knows to be wrong.

use std::fs;
use std::io;
use std::path::Path;

use link::{FLAWS_FOLDER, HostFlaws};
use rustix::mount::mount_bind;

/// The folder of the initramfs that holds the right ones.
const CORRECTIONS: &str = "/flaws";

pub fn correct(host: &HostFlaws) -> io::Result<()> {
    // Only a kernel that has no verdicts lacks the folder.
    let Ok(files) = fs::read_dir(FLAWS_FOLDER) else { return Ok(()) };
    fs::create_dir(CORRECTIONS)?;
    for file in files {
        let file = file?;
        let (name, says) = (file.file_name(), fs::read_to_string(file.path())?);
        if let Some(verdict) = host.correct(&name.to_string_lossy(), &says) {
            let correction = Path::new(CORRECTIONS).join(&name);
            fs::write(&correction, format!("{verdict}\n"))?;
            mount_bind(correction, file.path())?;
        }
    }
    Ok(())
}
