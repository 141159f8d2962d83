// Client state, and its reconciliation with the server's responses.
import { ApiError, fetchApi } from "./api.js";
import { capitalizeText } from "./dom.js";

const PREFETCH_GROUP_COUNT = 6;
const PRESELECTED_KINDS = ["alike", "sorted", "filed"];
const SINGLE_DOCUMENT_VIEWS = ["sample", "doubted"];

export const store = {
  state: null, // The server's last response.
  view: "groups",
  label: null, // The class that the view "class" shows.
  groups: null,
  groupIndex: 0, // The current group. A refit does not reorder it or the groups before it.
  isDocumentOpen: false, // All pages of the document under the cursor are displayed.
  errorMessage: "",
  isOffline: false,
  pendingMessages: [], // A status message for every action that the server has not acknowledged.
  groupChangeTime: -Infinity, // When a server response last changed the current group's documents.
  guessChangeTime: -Infinity,
  onChange() {},
};

const pendingRemovalIds = new Set();
let requestQueue = Promise.resolve();
let viewGeneration = 0;

export const getIds = (documents) => documents.map((doc) => doc.id);
export const getCurrentGroup = () => store.groups?.[store.groupIndex];
export const getCursorDocument = () => getCurrentGroup()?.documents[getCurrentGroup().cursor];
export const getUpcomingGroups = () =>
  store.groups?.slice(store.groupIndex + 1, store.groupIndex + 1 + PREFETCH_GROUP_COUNT) ?? [];

function initializeGroup(group) {
  const selectedIds = new Set(PRESELECTED_KINDS.includes(group.kind) ? getIds(group.documents) : []);
  return { ...group, selectedIds, cursor: 0, isTouched: false };
}

export function showView(view, label = null) {
  Object.assign(store, { view, label, groups: null, groupIndex: 0, isDocumentOpen: SINGLE_DOCUMENT_VIEWS.includes(view) });
  viewGeneration += 1;
  return sendRequest("state");
}

// A response does not replace a pinned group. A placeholder group is pinned only once the user has touched it.
function isPinned(group, index) {
  if (index > store.groupIndex || group.kind === "cut") return false;
  return group.isTouched || index < store.groupIndex || !["unread", "drawn"].includes(group.kind);
}

// A group of kind "cut" requires all of its documents. Any other group requires one.
const isDisplayable = (group) =>
  group.pages ? group.pages.every(([documentIndex]) => group.documents[documentIndex]) : group.documents.length;

function setDocuments(group, documents) {
  const index = documents.findIndex((doc) => doc.id === group.documents[group.cursor]?.id);
  group.cursor = index >= 0 ? index : Math.min(group.cursor, documents.length - 1);
  group.documents = documents;
}

function setGroups(groups) {
  store.groupIndex -= groups.slice(0, store.groupIndex).filter((group) => !isDisplayable(group)).length;
  store.groups = groups.filter(isDisplayable);
  store.groupIndex = Math.max(0, Math.min(store.groupIndex, store.groups.length - 1));
}

// Remove `documents` from all groups optimistically, before the server responds.
export function removeDocuments(documents) {
  for (const doc of documents) pendingRemovalIds.add(doc.id);
  for (const group of store.groups) setDocuments(group, group.documents.filter((doc) => !pendingRemovalIds.has(doc.id)));
  setGroups(store.groups);
}

function mergeState(state, pinnedIds) {
  const getCurrentKey = () => getIds(getCurrentGroup()?.documents ?? []).join();
  const previousKey = getCurrentKey();
  const classNames = state.classes.map(({ name }) => name);
  const pinnedGroups = (store.groups ?? []).filter(isPinned);
  for (const group of pinnedGroups) {
    const updated = group.documents.map((doc) => (pinnedIds.includes(doc.id) ? state.held[doc.id] : doc));
    setDocuments(group, updated.filter(Boolean));
    const needsGuess = group.guess ? !classNames.includes(group.guess.label) : group.kind === "alike";
    const guess = group.documents[0]?.guess ?? null;
    if (needsGuess && guess !== group.guess) [group.guess, store.guessChangeTime] = [guess, performance.now()];
  }
  const excludedIds = new Set([...pendingRemovalIds, ...pinnedGroups.flatMap((group) => getIds(group.documents))]);
  const newGroups = state.groups.map((group) =>
    initializeGroup({ ...group, documents: group.documents.filter((doc) => !excludedIds.has(doc.id)) }));
  setGroups([...pinnedGroups, ...newGroups]);
  if (previousKey && previousKey !== getCurrentKey()) store.groupChangeTime = performance.now();
}

// Requests are serialized, so that actions apply in order. `getFields` is called when the request is dequeued.
export function sendRequest(path, getFields = () => ({}), removedDocuments = []) {
  requestQueue = requestQueue.then(async () => {
    const pinnedIds = (store.groups ?? []).filter(isPinned).flatMap((group) => getIds(group.documents));
    const [requestGeneration, { view, label }] = [viewGeneration, store];
    let state = null;
    try {
      const limit = store.groupIndex + 2 + PREFETCH_GROUP_COUNT;
      const response = await fetchApi(path, { view, label, held: pinnedIds, limit, ...getFields() });
      if (response.status === 204 && !store.isOffline) return null;
      state = response.status === 204 ? null : await response.json();
      store.isOffline = false;
    } catch (error) {
      store.isOffline = !(error instanceof ApiError);
      if (!store.isOffline) store.errorMessage = capitalizeText(error.message);
      else if (path !== "state") store.errorMessage = "Your last action did not reach the server, and may need doing again.";
    }
    for (const doc of removedDocuments) pendingRemovalIds.delete(doc.id);
    if (state) {
      store.state = state;
      if (requestGeneration === viewGeneration) mergeState(state, pinnedIds);
    }
    store.onChange();
    return state;
  });
  return requestQueue;
}

export async function pollState() {
  await sendRequest("state", () => ({ version: store.isOffline ? null : store.state?.version }));
  setTimeout(pollState, document.hidden ? 3000 : 500);
}
