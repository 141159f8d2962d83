// HTTP client for the review API, with bearer token authentication.
import { getElement } from "./dom.js";

export class ApiError extends Error {}

let pendingTokenPrompt = null;

function promptForToken() {
  pendingTokenPrompt ??= new Promise((resolve) => {
    const dialog = getElement("login");
    getElement("login-title").textContent = sessionStorage.token
      ? "That token is wrong. Try again."
      : "This review needs the server's FUSEKIT_TOKEN.";
    dialog.onclose = () => {
      sessionStorage.token = getElement("token").value.replace(/[^ -~]/g, "").trim();
      pendingTokenPrompt = null;
      resolve();
    };
    dialog.showModal();
    getElement("token").select();
  });
  return pendingTokenPrompt;
}

// POST `body` to `path`, or GET it if there is no body. Prompt for the token and retry on status 401.
export async function fetchApi(path, body) {
  for (;;) {
    const headers = { Authorization: `Bearer ${sessionStorage.token ?? ""}`, "Content-Type": "application/json" };
    const response = await fetch(`api/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
    if (response.ok) return response;
    if (response.status !== 401) {
      const { detail } = await response.json().catch(() => ({}));
      throw new ApiError(typeof detail === "string" ? detail : `the server answered ${response.status}.`);
    }
    await promptForToken();
  }
}
