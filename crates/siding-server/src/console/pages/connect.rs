//! The page with client code for one queue.

use super::queue::{build_queue_page, load_queue_status};
use crate::{
    console::{layout::Page, request::PageRequest, snippets::render_snippet_card},
    error::Result,
};

pub async fn show_snippets(request: PageRequest) -> Result<Page> {
    let status = load_queue_status(&request).await?;
    let app = status.queue.get_app();
    let queue_name = status.queue.get_name();
    // Only the admin may read the password of the queue's login.
    let login = request.state.logins.find_queue_login(app, queue_name).filter(|_| request.is_admin());
    let content = render_snippet_card(&request, "Push to this queue", app, queue_name, login.as_deref());
    Ok(build_queue_page(&request, &status, "Connect", content))
}
