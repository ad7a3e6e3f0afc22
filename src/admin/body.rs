//! Reads the bodies of requests, within limits of size and time.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::error::{ApiError, ApiResult};

pub const BODY_BYTES: usize = 1024 * 1024;
/// For definitions and messages.
const LARGE_BODY_BYTES: usize = 128 * 1024 * 1024;
/// The bytes of large bodies that may be held at once.
static UPLOAD_ROOM: Semaphore = Semaphore::const_new(2 * LARGE_BODY_BYTES);
const BODY_TIME_LIMIT: Duration = Duration::from_secs(120);

/// Keeps its room for as long as any work holds its bytes, even after the caller has gone.
struct Upload {
    bytes: Bytes,
    _room: SemaphorePermit<'static>,
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn read_upload(body: Body) -> ApiResult<Bytes> {
    if body.size_hint().lower() > LARGE_BODY_BYTES as u64 {
        return Err(ApiError::bad_request(format!("a body may have at most {LARGE_BODY_BYTES} bytes")));
    }
    let most = body.size_hint().upper().unwrap_or(u64::MAX).min(LARGE_BODY_BYTES as u64) as usize;
    if most <= BODY_BYTES {
        return read_body(body, BODY_BYTES).await;
    }
    let Ok(Ok(room)) = tokio::time::timeout(BODY_TIME_LIMIT, UPLOAD_ROOM.acquire_many(most as u32)).await
    else {
        return Err(ApiError::unavailable("too many large requests are under way"));
    };
    Ok(Bytes::from_owner(Upload { bytes: read_body(body, most).await?, _room: room }))
}

pub async fn read_body(body: Body, limit: usize) -> ApiResult<Bytes> {
    match tokio::time::timeout(BODY_TIME_LIMIT, axum::body::to_bytes(body, limit)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) => {
            Err(ApiError::bad_request(format!("cannot read a body of at most {limit} bytes: {error}")))
        }
        Err(_) => {
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body took too long to arrive"))
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::poll_once;

    use super::*;

    #[tokio::test]
    async fn large_uploads_wait_for_room_until_the_bytes_of_others_are_dropped() {
        // Zeros that nobody touches take no memory.
        let upload = |length: usize| read_upload(vec![0; length].into());
        assert!(upload(LARGE_BODY_BYTES + 1).await.is_err());
        let (first, _second) =
            (upload(LARGE_BODY_BYTES).await.unwrap(), upload(LARGE_BODY_BYTES).await.unwrap());
        assert_eq!(upload(BODY_BYTES).await.unwrap().len(), BODY_BYTES);
        let (mut third, part) = (Box::pin(upload(BODY_BYTES + 1)), first.slice(..1));
        drop(first);
        assert!(poll_once(&mut third).await.is_none());
        drop(part);
        assert_eq!(third.await.unwrap().len(), BODY_BYTES + 1);
    }
}
