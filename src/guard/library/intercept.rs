//! What the guard does around each of libcuda's calls.

use core::ffi::{c_int, c_void};

use super::books::{Allocation, Books};
use super::call::{Call, Figures, Handle, Meaning};
use super::exchange::Gpu;
use super::layouts::PARENT;
use super::lock::with_books;
use super::wire::Question;

/// # Safety
/// As for any `ioctl`.
pub unsafe extern "C" fn ioctl(file: c_int, request: u64, argument: *mut c_void) -> c_int {
    // SAFETY: the arguments are our caller's.
    let call = unsafe { Call::new(file, request, argument) };
    // Each of these returns `None` where it has not dealt with the call.
    let handled = match call.meaning() {
        Meaning::Allocate { bytes, object } => with_books(|books| allocate(books, &call, bytes, object)).flatten(),
        Meaning::Free(handle) => with_books(|books| free(books, &call, handle)).flatten(),
        Meaning::Measure(figures) => with_books(|books| measure(books, &call, figures)).flatten(),
        Meaning::Create => create(&call),
        Meaning::Unknown => with_books(give_up).flatten(),
        Meaning::Irrelevant => None,
    };
    if handled.is_none() {
        call.make();
    }
    call.finish()
}

fn allocate(books: &mut Books, call: &Call, bytes: u64, object: usize) -> Option<()> {
    let Some(position) = books.locate(call).filter(|_| !books.is_blind) else { return give_up(books) };
    let gpu = &mut books.gpus[position];
    if gpu.is_within_terms(gpu.allocated.saturating_add(bytes)) || gpu.ask(Question::Take, bytes).is_yes {
        let request = call.save();
        call.make();
        while call.lacks_memory() && gpu.release_more(bytes) {
            call.repeat(&request);
        }
    } else {
        call.refuse();
    }
    if call.has_succeeded() {
        books.add(call.handle(object), Allocation { parent: call.handle(PARENT).object, gpu: position, bytes });
    }
    books.gpus[position].finish();
    Some(())
}

fn free(books: &mut Books, call: &Call, handle: Handle) -> Option<()> {
    if let Some(Allocation { gpu, bytes, .. }) = books.allocation(handle) {
        if !books.gpus[gpu].is_within_terms(books.gpus[gpu].allocated - bytes) {
            books.gpus[gpu].ask(Question::Give, bytes);
        }
        call.make();
        if call.has_succeeded() {
            books.remove(handle);
        }
        books.gpus[gpu].finish();
        return Some(());
    }
    books.is_device_or_client(handle).then_some(())?;
    call.make();
    if call.has_succeeded() {
        books.remove_all_below(handle);
    }
    for gpu in books.gpus.iter_mut().filter(|gpu| !gpu.is_within_terms(gpu.allocated)) {
        gpu.ask(Question::Give, 0);
        gpu.finish();
    }
    Some(())
}

/// The keepers hold still meanwhile, so that the driver's figure and theirs are of one moment.
fn measure(books: &mut Books, call: &Call, figures: Figures) -> Option<()> {
    let position = books.locate(call).filter(|_| !books.is_blind)?;
    let gpu = &mut books.gpus[position];
    let terms = gpu.ask(Question::Measure, 0);
    call.make();
    if call.has_succeeded() {
        figures.rewrite(|free| free.saturating_add(terms.held).min(terms.free), |total| total.min(terms.total));
    }
    gpu.finish();
    Some(())
}

/// Such calls may take long, so the books are locked only once one has lacked memory. Which GPU it is for
/// cannot be told, so all are asked.
fn create(call: &Call) -> Option<()> {
    let request = call.save();
    call.make();
    if call.lacks_memory() {
        with_books(|books| {
            let ask_all = |released: bool, gpu: &mut Gpu| gpu.release_more(0) | released;
            while call.lacks_memory() && books.gpus.iter_mut().fold(false, ask_all) {
                call.repeat(&request);
            }
            books.gpus.iter_mut().for_each(Gpu::finish);
        });
    }
    Some(())
}

/// Tells the keepers to treat this process like one that the library did not reach.
fn give_up(books: &mut Books) -> Option<()> {
    if !core::mem::replace(&mut books.is_blind, true) {
        for gpu in &mut books.gpus {
            gpu.ask(Question::Blind, 0);
            gpu.finish();
        }
    }
    None
}
