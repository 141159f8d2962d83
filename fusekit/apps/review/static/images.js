// Cache of thumbnails and page images. Concurrency is limited, so that an action always has a free connection.
import { ApiError, fetchApi } from "./api.js";
import { createElement } from "./dom.js";

const MAX_CONCURRENT_REQUESTS = 3;
const MAX_CACHE_SIZE = 500;
const cache = new Map();
const pendingPaths = new Set();
let requestedPaths = [];
let onLoad = () => {};

export const getThumbnailPath = (doc) => `thumbnails/${doc.id}`;
export const getPagePath = (doc, pageNumber) => `pages/${doc.id}/${pageNumber}`;
export const getPageCount = (doc) => (cache.get(getThumbnailPath(doc)) ?? cache.get(getPagePath(doc, 1)))?.pageCount;

export function createPicture(path, alt = "") {
  const { url, isTall, text, error } = cache.get(path) ?? {};
  const image = url && createElement("img", { src: url, alt, class: isTall ? "tall" : null, draggable: false });
  const fallback = (text || error) && createElement("pre", { class: error ? "failed" : null }, text || error);
  return createElement("span", { class: "picture" }, image, fallback);
}

// Replace the request queue with `paths`, in priority order. `callback` runs after every load.
export function requestImages(paths, callback) {
  [requestedPaths, onLoad] = [paths, callback];
  for (const path of requestedPaths) {
    if (pendingPaths.size < MAX_CONCURRENT_REQUESTS && !cache.has(path) && !pendingPaths.has(path)) loadImage(path);
  }
}

async function loadImage(path) {
  pendingPaths.add(path);
  try {
    cache.set(path, await fetchImage(path));
  } catch (error) {
    if (!(error instanceof ApiError)) return; // A network error: the next render retries.
    cache.set(path, { error: `Cannot be shown: ${error.message}` });
  } finally {
    pendingPaths.delete(path);
  }
  for (const [cachedPath, { url }] of cache) {
    if (cache.size <= MAX_CACHE_SIZE) break;
    if (requestedPaths.includes(cachedPath)) continue;
    URL.revokeObjectURL(url);
    cache.delete(cachedPath);
  }
  onLoad();
}

async function fetchImage(path) {
  const response = await fetchApi(path);
  const [pageCount, blob] = [Number(response.headers.get("X-Pages")), await response.blob()];
  if (!blob.type.startsWith("image/")) return { pageCount, text: await blob.text() };
  const image = Object.assign(new Image(), { src: URL.createObjectURL(blob) });
  await image.decode();
  return { pageCount, url: image.src, isTall: image.height > 1.25 * image.width };
}
