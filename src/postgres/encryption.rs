//! Lets tokio-postgres use the same TLS client as the replication connection.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_openssl::SslStream;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::{
    net::{
        tls::{self, TlsSettings},
        wire::Socket,
    },
    outbox::failure::{Failure, Result},
};

/// As with libpq, the certificate files are read only once the server has agreed to TLS.
pub(super) struct Encryption {
    pub settings: TlsSettings,
    pub host: String,
}

pub(super) struct Encrypted(SslStream<Box<dyn Socket>>);

impl TlsConnect<Box<dyn Socket>> for Encryption {
    type Stream = Encrypted;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Encrypted>>;

    fn connect(self, socket: Box<dyn Socket>) -> Self::Future {
        Box::pin(async move { self.settings.connector(&self.host)?.handshake(socket).await.map(Encrypted) })
    }
}

impl TlsStream for Encrypted {
    fn channel_binding(&self) -> ChannelBinding {
        tls::end_point_hash(self.0.ssl()).map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Encrypted {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, into)
    }
}

impl AsyncWrite for Encrypted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
