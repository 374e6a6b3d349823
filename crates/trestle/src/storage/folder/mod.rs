//! A guest's shared folder: making its image from a host folder, and copying its files out again.

mod export;
mod item;
mod pack;
#[cfg(test)]
mod tests;
mod to_folder;
mod to_tar;

pub use export::{export_archive, export_image, export_tree};
pub use item::{Body, Item, each_in_tree, show_now_and_then, shown};
pub use pack::{Owners, format, pack};
pub use to_tar::TarWriter;
