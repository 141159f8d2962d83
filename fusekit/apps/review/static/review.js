// Entry point: commands, and their keyboard and mouse bindings.
import { formatCount, getElement } from "./dom.js";
import { pickClassName } from "./picker.js";
import { describeAction, renderPage } from "./render.js";
import {
  getCurrentGroup, getCursorDocument, getIds, pollState, removeDocuments, sendRequest, showView, store,
} from "./store.js";

// Input within this interval after a server-side change was aimed at the previous content, and is ignored.
const INPUT_GUARD_MS = 500;
const isRecent = (time) => performance.now() - time < INPUT_GUARD_MS;
const getClassNames = () => store.state.classes.map(({ name }) => name);
const undoContextByActionId = new Map();

function getTargetDocuments(cursorOnly) {
  const group = getCurrentGroup();
  if (!group || group.kind === "cut" || isRecent(store.groupChangeTime)) return [];
  const selected = group.documents.filter((doc) => group.selectedIds.has(doc.id));
  return cursorOnly || store.isDocumentOpen || !selected.length ? [getCursorDocument()] : selected;
}

// Apply an action to `documents` of the current group, and save the group so that an undo restores it.
async function submitAction(path, fields, documents, message) {
  const group = getCurrentGroup();
  const undoContext = { view: store.view, label: store.label, group: { ...group, documents: [...group.documents] } };
  removeDocuments(documents);
  store.pendingMessages.push(message);
  const state = await sendRequest(path, () => fields, documents);
  store.pendingMessages.shift();
  if (state) undoContextByActionId.set(state.last.id, undoContext);
  else showView(store.view, store.label);
  renderPage();
}

function labelDocuments(label, documents) {
  const group = getCurrentGroup();
  if (!documents.length || !group) return;
  group.isTouched = true;
  const seen = Object.fromEntries(documents.map((doc) => [doc.id, doc.decision]));
  const isSelected = (doc) => group.selectedIds.has(doc.id);
  const unticked = documents.every(isSelected) ? getIds(group.documents.filter((doc) => !isSelected(doc))) : [];
  const message = describeAction({ kind: "place", count: documents.length, label });
  submitAction("place", { seen, to: label, unticked }, documents, message);
  if (group !== getCurrentGroup()) {
    store.isDocumentOpen &&= store.view !== "groups";
  } else if (group.kind === "alike" && !store.isDocumentOpen && !group.documents.some(isSelected)) {
    store.groups.splice(store.groupIndex, 1); // The next refit regroups the deselected documents.
    store.groupIndex = Math.max(0, Math.min(store.groupIndex, store.groups.length - 1));
  }
}

function submitBoundaryAction(path, fields, documents) {
  if (isRecent(store.groupChangeTime)) return;
  submitAction(path, { ...fields, ids: getIds(documents) }, documents, describeAction({ kind: path }));
}

function moveCursor(offset) {
  const group = getCurrentGroup();
  if (!group) return;
  const cursor = group.cursor + offset;
  group.isTouched = true;
  if (cursor >= 0 && cursor < group.documents.length) group.cursor = cursor;
  else if (store.isDocumentOpen) selectGroup(store.groupIndex + offset);
}

function selectGroup(index) {
  // The random sample ends at its first unlabelled document, so that view allows no skipping.
  if (!store.groups?.[index] || store.view === "sample") return;
  store.groupIndex = index;
  getCurrentGroup().isTouched = true;
  sendRequest("state");
}

const getColumnCount = () => getComputedStyle(getElement("tiles")).gridTemplateColumns.split(" ").length;

// A command takes the `data-value` of its button, and whether Shift restricts it to the document under the cursor.
const commands = {
  confirmGuess(_, cursorOnly) {
    const group = getCurrentGroup();
    if (group?.kind === "cut") {
      return group.documents.length > 1 ? commands.joinParts() : commands.cutDocument(group.pages[1][1]);
    }
    if (!group?.guess) return commands.promptForLabel(null, cursorOnly);
    if (!isRecent(store.guessChangeTime)) labelDocuments(group.guess.label, getTargetDocuments(cursorOnly));
  },
  assignLabel: (label, cursorOnly) => labelDocuments(label, getTargetDocuments(cursorOnly)),
  excludeDocuments: (_, cursorOnly) => labelDocuments(null, getTargetDocuments(cursorOnly)),
  keepDecision() {
    const group = getCurrentGroup();
    if (group?.kind === "doubted") labelDocuments(getCursorDocument().label, getTargetDocuments(true));
    if (group?.kind === "cut") submitBoundaryAction("keep", { page: group.pages[1][1] }, group.documents);
  },
  joinParts: () => submitBoundaryAction("join", {}, getCurrentGroup().documents),
  cutDocument: (pageNumber) => submitBoundaryAction("cut", { page: Number(pageNumber) }, [getCursorDocument()]),
  async promptForLabel(_, cursorOnly) {
    const documents = getTargetDocuments(cursorOnly);
    if (!documents.length) return;
    getCurrentGroup().isTouched = true;
    const title = `File ${formatCount(documents.length, "document")} as`;
    const label = await pickClassName(title, getClassNames(), { formatNew: (name) => `New class “${name}”` });
    if (label) labelDocuments(label, documents);
  },
  async addClass() {
    const name = await pickClassName("Add a class", [], { formatNew: (name) => `Add “${name}”` });
    if (name) await sendRequest("add", () => ({ name }));
  },
  async renameClass() {
    const old = store.label ?? (await pickClassName("Rename or merge which class?", getClassNames()));
    if (!old) return;
    const mergeTargets = getClassNames().filter((name) => name !== old);
    const name = await pickClassName(`Rename “${old}”, or merge it into another class`, mergeTargets, {
      formatExisting: (name) => `Merge into “${name}”`,
      formatNew: (name) => `Rename to “${name}”`,
      listNewFirst: true,
    });
    const state = name && name !== old && (await sendRequest("rename", () => ({ old, name })));
    if (state) showView(store.view, store.label && state.last.label);
  },
  async undoAction() {
    if (!store.state.last && !store.pendingMessages.length) return;
    let action;
    const state = await sendRequest("undo", () => ({ action: (action = store.state.last)?.id ?? "" }));
    if (!state) return;
    const context = undoContextByActionId.get(action.id);
    if (action.kind !== "place" || context?.view !== store.view || context.label !== store.label) {
      const label = store.label && !getClassNames().includes(store.label) ? action.old : store.label;
      return showView(store.view === "class" && !label ? "groups" : store.view, label);
    }
    const restoredIds = new Set(getIds(context.group.documents));
    const previousGroups = (store.groups ?? [])
      .slice(0, store.groupIndex)
      .filter((group) => !group.documents.some((doc) => restoredIds.has(doc.id)));
    store.groups = [...previousGroups, { ...context.group, isTouched: true }];
    store.groupIndex = previousGroups.length;
    store.groupChangeTime = -Infinity;
    sendRequest("state");
  },
  async browseClass() {
    const label = await pickClassName("Browse a class", getClassNames());
    if (label) showView("class", label);
  },
  showView: (view) => void showView(view),
  showClass: (label) => void showView("class", label),
  toggleSelection(index) {
    const group = getCurrentGroup();
    if (!group) return;
    Object.assign(group, { cursor: Number(index ?? group.cursor), isTouched: true });
    if (!group.selectedIds.delete(getCursorDocument().id)) group.selectedIds.add(getCursorDocument().id);
  },
  toggleSelectAll() {
    const group = getCurrentGroup();
    if (!group) return;
    const ids = getIds(group.documents);
    Object.assign(group, { selectedIds: new Set(ids.every((id) => group.selectedIds.has(id)) ? [] : ids), isTouched: true });
  },
  toggleDocument(index) {
    const group = getCurrentGroup();
    if (!group) return;
    Object.assign(group, { cursor: Number(index ?? group.cursor), isTouched: true });
    store.isDocumentOpen = !store.isDocumentOpen;
  },
  closeDocument: () => void (store.isDocumentOpen = false),
  moveCursorLeft: () => moveCursor(-1),
  moveCursorRight: () => moveCursor(1),
  moveCursorUp: () => moveCursor(-getColumnCount()),
  moveCursorDown: () => moveCursor(getColumnCount()),
  showNextGroup: (offset) => selectGroup(store.groupIndex + Number(offset ?? 1)),
  showPreviousGroup: () => selectGroup(store.groupIndex - 1),
  showHelp: () => getElement("help").showModal(),
  showFinishDialog() {
    getElement("finishing").dataset.started = "step" in store.state.finishing;
    renderPage();
    getElement("finishing").showModal();
  },
  async startFinalization() {
    getElement("finishing").dataset.started = Boolean(await sendRequest("finish"));
  },
};

const KEY_BINDINGS = {
  enter: ["confirmGuess"], c: ["promptForLabel"], s: ["excludeDocuments"], k: ["keepDecision"],
  " ": ["toggleSelection"], a: ["toggleSelectAll"], o: ["toggleDocument"], escape: ["closeDocument"],
  n: ["showNextGroup"], p: ["showPreviousGroup"], u: ["undoAction"], f: ["showFinishDialog"], "?": ["showHelp"],
  b: ["browseClass"], e: ["renameClass"], "+": ["addClass"],
  g: ["showView", "groups"], r: ["showView", "sample"], w: ["showView", "doubted"], d: ["showView", "cuts"],
  arrowleft: ["moveCursorLeft"], arrowright: ["moveCursorRight"], arrowup: ["moveCursorUp"], arrowdown: ["moveCursorDown"],
};

function getKeyBinding(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return key === "z" && !event.shiftKey ? ["undoAction"] : null;
  if ([" ", "enter"].includes(key) && event.target.closest("button")) return null;
  if (store.isDocumentOpen && [" ", "arrowup", "arrowdown"].includes(key)) return null; // These keys scroll the pages.
  // Shift changes `event.key` of a digit to a symbol, so digits are matched by `event.code`.
  const digit = event.code.match(/^(?:Digit|Numpad)(\d)$/)?.[1];
  if (!digit || key.startsWith("arrow")) return KEY_BINDINGS[key];
  const label = getClassNames()[(Number(digit) + 9) % 10];
  return label && ["assignLabel", label];
}

async function runCommand(name, value, cursorOnly) {
  store.errorMessage = "";
  const completion = commands[name](value, cursorOnly);
  renderPage({ focus: true });
  await completion;
  renderPage({ focus: true });
}

addEventListener("keydown", (event) => {
  const binding = store.state && !document.querySelector("dialog[open]") && getKeyBinding(event);
  if (!binding) return;
  event.preventDefault();
  // Key auto-repeat would label consecutive groups, so only the arrow keys repeat.
  if (!event.repeat || event.key.startsWith("Arrow")) runCommand(binding[0], binding[1], event.shiftKey);
});

addEventListener("click", (event) => {
  event.target.closest("[data-close]")?.closest("dialog").close();
  const { command, value } = event.target.closest("[data-command]")?.dataset ?? {};
  // The second click of a double click would apply to the next group.
  const isRepeat = event.detail > 1 && ["confirmGuess", "keepDecision", "cutDocument"].includes(command);
  if (command && store.state && !isRepeat) runCommand(command, value, event.shiftKey);
});

addEventListener("dblclick", (event) => event.target.closest(".tile") && runCommand("toggleDocument"));
addEventListener("beforeunload", (event) => store.pendingMessages.length && event.preventDefault());

store.onChange = renderPage;
pollState();
