use reqwest::Method;
use serde_json::json;

use crate::server::*;

async fn get_status(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn anonymous_access_on_loopback_is_limited_to_local_programs_and_default_app() {
    let server = Server::start(Store::Memory).await;
    server.run_cli("queues create shop orders");
    let build_stats_request = || server.build_request(Method::GET, "/stats");
    assert_eq!(get_status(build_stats_request()).await, 200);
    for (name, value, expected) in [
        ("origin", "https://shop.example", 403),
        ("sec-fetch-site", "cross-site", 403),
        ("sec-fetch-site", "same-site", 403),
        ("host", "rebound.example:8080", 401),
        ("x-forwarded-for", "192.0.2.1", 401),
        ("authorization", "Bearer wrong", 401),
    ] {
        assert_eq!(get_status(build_stats_request().header(name, value)).await, expected, "{name}");
    }
    assert_eq!(
        get_status(server.build_request(Method::GET, "/?Action=ListQueues").header("sec-fetch-site", "cross-site"))
            .await,
        403
    );
    assert_eq!(
        get_status(build_stats_request().header("host", "proxy.example").bearer_auth(server.read_token())).await,
        200
    );
    for path in ["/v1/apps/shop/queues/orders", "/v1/apps/default/env", "/v1/caches", "/v1/export"] {
        assert_eq!(server.get(path).await.0, 401, "{path}");
    }
}

#[tokio::test]
async fn port_variable_disables_anonymous_access_by_default() {
    use std::os::unix::fs::PermissionsExt;

    let mut server = Server::create_unstarted(Store::Sqlite);
    server.start_process(&[("PORT", "0"), ("SIDING_METRICS_TOKEN", "watch")]).await;
    let (status, error_body) = server.get("/stats").await;
    assert!(status == 401 && error_body["error"].as_str().unwrap().contains("--allow-anonymous"));
    assert!(server.read_log().contains("anonymous access is off") && !server.read_log().contains(&server.read_token()));
    assert_eq!(std::fs::metadata(server.get_path("data/token")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(server.get("/healthz").await.0, 200);
    for (path, expected) in [("/metrics", 200), ("/stats", 401)] {
        assert_eq!(get_status(server.build_request(Method::GET, path).bearer_auth("watch")).await, expected);
    }

    let token = server.read_token();
    server.stop_process("TERM");
    server.start_process(&[("SIDING_ADVERTISE_HOST", "queue.example"), ("SIDING_ALLOW_ANONYMOUS", "1")]).await;
    assert_eq!(get_status(server.build_request(Method::GET, "/stats").header("host", "queue.example")).await, 200);
    server.run_cli("queues create shop orders");
    assert_eq!(server.read_token(), token);
    assert_eq!(&*server.get_app_variables("shop")["SIDING_QUEUE_ORDERS_HOST"], "queue.example");
}

#[tokio::test]
async fn start_on_railway_without_volume_requires_explicit_store() {
    let railway_variables = [("RAILWAY_ENVIRONMENT_ID", "1")];
    assert!(
        Server::create_unstarted(Store::Sqlite)
            .start_process_expecting_failure(&railway_variables)
            .contains("no volume")
    );
    let mut server = Server::create_unstarted(Store::Memory);
    server.start_process(&railway_variables).await;
    assert!(server.read_log().contains("no volume"));
}

on_every_server! {
    async fn login_cannot_access_other_app(store) {
        let server = Server::start(store).await;
        server.run_cli("queues create secret plans");
        let login = server.run_cli_json("queues create shop orders --storage 1");
        let sibling = server.run_cli_json("queues create shop emails");
        let build_login_request = |method, path: &str| {
            server.build_request(method, path).basic_auth(login["user"].as_str().unwrap(), login["password"].as_str())
        };
        for path in ["/metrics", "/v1/queues", "/v1/apps", "/v1/apps/shop/env", "/v1/apps/shop/logins"] {
            let text = build_login_request(Method::GET, path)
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap()
                .text()
                .await
                .unwrap();
            assert!(
                text.contains("shop")
                    && !text.contains("secret")
                    && !text.contains(sibling["password"].as_str().unwrap()),
                "{path}"
            );
        }
        let existing = send_request(build_login_request(Method::GET, "/v1/apps/secret/queues/plans")).await;
        assert_eq!(existing.0, 403);
        assert_eq!(&existing, &send_request(build_login_request(Method::GET, "/v1/apps/absent/queues/plans")).await);
        assert_eq!(
            get_status(
                build_login_request(Method::PATCH, "/v1/apps/shop/queues/orders").json(&json!({ "quota": null }))
            )
            .await,
            403
        );
    }
}

#[tokio::test]
#[ignore = "needs a certificate"]
async fn http_port_serves_tls_with_configured_certificate() {
    let [certificate, key, authority] =
        ["TLS_CERT", "TLS_KEY", "AUTHORITY"].map(|name| std::env::var(format!("SIDING_TEST_{name}")).unwrap());
    let mut server = Server::create_unstarted(Store::Memory);
    server.start_process(&[("SIDING_TLS_CERT", &certificate), ("SIDING_TLS_KEY", &key)]).await;
    server.url = server.url.replace("127.0.0.1", "localhost");
    assert!(server.url.starts_with("https://") && server.run_cli_expecting_failure("health").contains("certificate"));
    assert!(server.build_command(&["health"]).env("SSL_CERT_FILE", authority).output().unwrap().status.success());
}
